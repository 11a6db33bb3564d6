"""The commands' output, their help, and their refusals."""

import json
import runpy
import subprocess
import sys

import jax
import pytest

import pdlm
from pdlm.cli.main import COMMANDS
from pdlm.study.named import STUDIES
from tests.support import ROOT, latest, start, train_flags, write_corpus


def test_train_prints_progress_to_stderr_and_the_table_to_stdout(corpus, tmp_path, cli):
    status, out, err = cli(
        *train_flags(corpus, tmp_path, {"eval.buckets": "9999,50", "max_steps": 5})
    )
    test = json.loads((tmp_path / "results.json").read_text())["test"]
    assert (
        status == 0
        and err.startswith(f"Back end {jax.default_backend()}, {jax.device_count()} device")
        and "tokens/s" in err
        and " left" in err
    )
    lines = [line.split() for line in out.splitlines()]
    assert ["split", "tokens", "raw", "calibrated", "counterpart", "bits", "per", "byte"] in lines
    perplexities = [f"{test['perplexity']:.2f}"] * 3
    assert ["test", str(test["tokens"]), *perplexities, f"{test['bits_per_byte']:.3f}"] in lines
    assert ["0", "-", "0", "0", "empty", "empty"] in lines


def test_prepare_reports_the_splits(corpus, cli):
    tokens = len((corpus / "valid.txt").read_text(encoding="utf-8").replace("\n", " . ").split())
    assert ["valid", str(tokens), "0.00%"] in map(
        str.split, cli("prepare", f"--config.data.source={corpus}")[1].splitlines()
    )


def test_evaluate_takes_a_split_and_a_temperature(trained, cli):
    _, out, _ = cli(
        "evaluate", f"--workdir={trained}", "--split=test", "--temperature", "1e6", "--json"
    )
    # So high a temperature makes the model uniform over its vocabulary.
    assert json.loads(out)["perplexity"] == pytest.approx(32, rel=1e-3)


def test_the_table_names_a_given_temperature(trained, cli):
    _, output, _ = cli("evaluate", f"--workdir={trained}", "--temperature=1.1")
    assert "At --temperature=1.1" in output and "Untempered" not in output


def test_evaluate_takes_other_buckets_and_names_its_checkpoint(trained, cli):
    result = json.loads(cli("evaluate", f"--workdir={trained}", "--buckets=50,", "--json")[1])
    frequent, rare = result["buckets"]
    assert frequent["counts"][0] >= 50 > rare["counts"][1]
    assert result["step"] == latest(trained).progress.best_step


def test_help_needs_no_jax_so_it_is_quick_and_an_early_ctrl_c_is_caught():
    code = (
        "import atexit, sys; atexit.register(lambda: print('jax' in sys.modules))\n"
        "from pdlm.cli.main import main; main(['train', '--help'])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("\nFalse\n")


def test_the_help_of_sweep_names_every_study(cli):
    assert ", ".join(STUDIES) in cli("sweep", "--help")[1]


@pytest.mark.slow
def test_score_reads_standard_input_as_utf8_in_any_locale(trained):
    environment = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    process = start(
        ["score", f"--workdir={trained}", "--per_token"], env=environment, stdin=subprocess.PIPE
    )
    rows = [line.split("\t") for line in process.communicate("café 語\n\n")[0].splitlines()]
    assert [row[2:] if not row[0] else row[1] for row in rows] == [
        "3",
        ["café"],
        ["語", "unknown"],
        ["<eos>"],
        "1",
        ["<eos>"],
    ]
    assert float(rows[0][0]) == pytest.approx(
        pdlm.load(trained).score("café 語")[0]["log_prob"], abs=1e-5
    )


def test_score_prints_one_object_a_line_blank_ones_too(trained, tmp_path, cli):
    (tmp_path / "text").write_bytes("café w1\n\nw2".encode("latin-1"))
    arguments = ["score", f"--workdir={trained}", f"--text={tmp_path / 'text'}", "--json", "--raw"]
    assert "line 1" in cli(*arguments)[2]
    rows = list(map(json.loads, cli(*arguments, "--encoding=latin-1")[1].splitlines()))
    assert rows == pdlm.load(trained).score(["café w1", "", "w2"], calibrated=False)


def test_generate_prints_the_prompt_and_its_continuation(trained, cli):
    out = cli("generate", f"--workdir={trained}", "--prompt=w1 w2", "--seed=3", "--top_p=0.9")[1]
    assert out[:-1].replace("\n", " <eos> ").split() == [
        "w1",
        "w2",
        *pdlm.load(trained).generate("w1 w2", seed=3, top_p=0.9),
    ]


@pytest.mark.parametrize("name", COMMANDS)
def test_help_is_short_and_the_same_through_launch(name, cli, monkeypatch, capsys):
    first, *others = name.split()
    status, out, _ = cli(first, *others, "--help")
    assert status == 0 and len(out.splitlines()) < 30 and "logtostderr" not in out
    assert name in cli("--help")[1]

    monkeypatch.setattr(sys, "argv", ["script", *others, "--help"])
    with pytest.raises(SystemExit):
        runpy.run_path(ROOT / "launch" / f"{first}.py", run_name="__main__")
    assert capsys.readouterr().out == out


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config=quik", "Did you mean quick?"),
        ("--config=missing.py", "missing.py does not exist"),
        ("--config.loss.pwer=1.1", "Did you mean loss.power?"),
        ("--config.power=1.1", "Did you mean loss.power?"),
        ("--power=1.1", "Did you mean --config.loss.power?"),
        ("--wrokdir=x", "Did you mean --workdir?"),
        ("--config.loss.divergence=gama", "Did you mean gamma?"),
        ("--config.loss.estimator=sampled", "Did you mean sampled_softmax?"),
        ("--config.loss.power=inf", "loss.power=inf is not valid"),
        ("--config.loss.power=nan", "loss.power=nan is not valid"),
        ("--config.loss.power=1,1", "loss.power='1,1' is not valid"),
        ("--config.epochs=1.5", "epochs='1.5' is not valid"),
        ("--config.model.input_dropout=1", "model.input_dropout=1 is not valid"),
        ("--config.eval.buckets=0", "eval.buckets=0 is not valid"),
        ("--config.data.lowercase=maybe", "config.data.lowercase=maybe"),
        ("--config.data.encoding=klingon", "data.encoding='klingon' is no text encoding"),
        ("--config.data.source=pbt", "data.source='pbt' does not exist. Did you mean ptb?"),
        ("--config.data.source={empty}", "valid.txt is empty"),
        ("--config.batch_size=5000", "is too short"),
        ("--workdir={empty}/test.txt", "is a file"),
        ("stray", "takes only flags"),
    ],
)
def test_a_mistake_gets_one_message_before_any_compilation(
    corpus, tmp_path, cli, flag, message, caplog
):
    empty = write_corpus(tmp_path / "empty", valid="")
    with jax.log_compiles():
        status, out, err = cli(*train_flags(corpus, tmp_path / "run"), flag.format(empty=empty))
    last = err.splitlines()[-1]
    assert (status, out) == (1, "") and last.startswith("Error: ") and message in last
    assert "Compiling" not in caplog.text and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian", "Did you mean train?"),
        ("train", "needs --workdir"),
        ("evaluate --workdir={run}/checkpoints", "holds no run"),
        ("evaluate --workdir={run} --split=tset", "Did you mean test?"),
        ("evaluate --workdir={run} --temperature=0", "temperature=0.0 is not valid"),
        ("evaluate --workdir={run} --split=test --text=x", "Choose one"),
        ("evaluate --workdir={run} --buckets=0", "eval.buckets=0 is not valid"),
        ("score --workdir={run} --text=missing.txt", "Cannot read missing.txt"),
        ("generate --workdir={run} --top_p=2", "top_p=2.0 is not valid"),
        ("generate --workdir={run} --seed=x", "--seed=x"),
    ],
)
def test_other_commands_refuse_mistakes(trained, cli, arguments, message):
    status, out, err = cli(*arguments.format(run=trained).split())
    assert (status, out) == (1, "") and message in err.splitlines()[-1]
