"""A command's absl flags: defining them, parsing them, and the help that lists them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from absl import flags
from absl.flags import FlagValues

from pdlm.errors import UserError, did_you_mean
from pdlm.system import files, load_plugins

if TYPE_CHECKING:
    from pdlm.config import Config

FlagValue: TypeAlias = Any  # of the type that the flag's `kind` names

_DEFINE: dict[type, Callable[..., object]] = {
    str: flags.DEFINE_string,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    bool: flags.DEFINE_boolean,
    list: flags.DEFINE_multi_string,  # may be given many times
}
_LOCAL_PATHS = ("workdir", "output", "against")  # flags that cannot be addresses


class Flag(NamedTuple):
    """A flag of a command."""

    name: str
    kind: type
    default: FlagValue
    doc: str
    placeholder: str = ""  # stands for the value in the help
    required: bool = False


CONFIG = Flag(
    "config",
    str,
    "quick",
    "a preset such as tiny, quick, ptb, transformer or finetune; FILE.py; or config.json",
    "NAME",
)
WORKDIR = Flag("workdir", str, None, "the run folder", "FOLDER", required=True)
JSON = Flag("json", bool, False, "print JSON")
MAX_MINUTES = Flag(
    "max_minutes", float, None, "stop in this time; the same command then continues", "MINUTES"
)
PLUGIN = Flag(
    "plugin", list, None, "a file or module that calls pdlm.register; may repeat", "FILE.py"
)
CHECKPOINT = Flag("checkpoint", str, "best", "the run's checkpoint to read", "best|last")
ENCODING = Flag("encoding", str, None, "the text's encoding, if not the run's", "NAME")


@dataclasses.dataclass(frozen=True)
class Command:
    """A command. Its flags are its own, so no library's flags show in its help."""

    name: str
    summary: str
    action: Callable[[FlagValues], None]
    own_flags: Sequence[Flag]

    @property
    def flags(self) -> list[Flag]:
        """Returns its own flags, and those that every command takes."""
        return [*self.own_flags, PLUGIN]

    @property
    def preset(self) -> str | None:
        """Returns the default of `--config`, if the command takes one."""
        return next((flag.default for flag in self.flags if flag.name == CONFIG.name), None)

    def run(self, arguments: Sequence[str]) -> None:
        """Parses the arguments and does the command's work, or prints its help."""
        if {"--help", "-h", "--helpfull"} & set(arguments):
            # So that the help lists the names that they register.
            plugins = [argument for argument in arguments if argument.startswith("--plugin=")]
            load_plugins(plugin.removeprefix("--plugin=") for plugin in plugins)
            print(self._help(full="--helpfull" in arguments))
        else:
            values = self._parse(arguments)
            from pdlm.system import compilation  # It brings JAX.

            compilation.skip_kernel_search()
            compilation.keep_compiled_programs()
            load_plugins(values.plugin or ())
            self.action(values)

    def _parse(self, arguments: Sequence[str]) -> FlagValues:
        values = FlagValues()
        for flag in self.flags:
            _DEFINE[flag.kind](flag.name, flag.default, flag.doc, flag_values=values)
        if self.preset:
            switches = _define_fields(values)
            # A switch that also takes "none" is text to absl, but may stand alone like the others.
            arguments = [
                f"{argument}=true" if argument in switches else argument for argument in arguments
            ]

        usage = f"`pdlm {self.name} --help` lists the flags."
        try:
            _, *extra = values([self.name, *arguments])
        except flags.UnrecognizedFlagError as error:
            if self.preset and error.flagname.startswith("config."):
                from pdlm.config import Config, find

                find(
                    Config(), error.flagname.removeprefix("config.")
                )  # It names the nearest field.
            hint = did_you_mean(f"--{error.flagname}", [f"--{name}" for name in values], usage)
            if meant := [name for name in values if name.endswith(f".{error.flagname}")]:
                hint = f"Did you mean --{meant[0]}?"
            if self.name == "train" and error.flagname == "model":
                hint = "To start from a published model, give --config.init_from."
            raise UserError(f"pdlm {self.name} has no flag --{error.flagname}. {hint}") from None
        except flags.Error as error:
            raise UserError(f"{str(error).rstrip('.')}. {usage}") from None
        if extra:
            raise UserError(
                f"pdlm {self.name} takes only flags, written --NAME=VALUE, not {extra[0]!r}. "
                f"{usage}"
            )
        for flag in self.flags:
            if flag.required and values[flag.name].value is None:
                raise UserError(
                    f"pdlm {self.name} needs --{flag.name}={flag.placeholder}: {flag.doc}."
                )
            if flag.name in _LOCAL_PATHS and (path := values[flag.name].value):
                files.local_path(path, f"--{flag.name}")
        return values

    def _help(self, full: bool) -> str:
        required = "".join(
            f" --{flag.name}={flag.placeholder}" for flag in self.flags if flag.required
        )
        lines = [f"Usage: pdlm {self.name}{required} [FLAGS]", "", self.summary, ""]
        for flag in self.flags:
            name = f"--{flag.name}={flag.placeholder}" if flag.placeholder else f"--{flag.name}"
            has_default = flag.kind is not bool and flag.default not in (None, "")
            default = f" (default {flag.default})" if has_default else ""
            lines.append(f"  {name:<23} {flag.doc}{default}")
            if flag.name == CONFIG.name:
                lines.append(
                    f"  {'--config.FIELD=VALUE':<24}change a field, as in --config.loss.power=1.1"
                )
        if self.preset:
            fields = _field_help(self.preset) if full else ["--helpfull lists every field."]
            lines += ["", *fields]
        return "\n".join(lines)


def config_from(values: FlagValues) -> "Config":
    """Returns the config that `--config` and its `--config.FIELD` flags describe."""
    from pdlm.config import load_config

    return load_config(values.config, overrides_from(values))


def overrides_from(values: FlagValues) -> dict[str, FlagValue]:
    """Returns the values of the `--config.FIELD` flags that were given, by dotted name."""
    given = [name for name in values if name.startswith("config.") and values[name].present]
    return {name.removeprefix("config."): values[name].value for name in given}


def numbers_from(values: FlagValues, name: str, kind: type = float) -> list[FlagValue]:
    """Returns the numbers of a flag that has commas between them."""
    text = values[name].value
    try:
        return [] if text is None else [kind(item) for item in text.removesuffix(",").split(",")]
    except ValueError:
        raise UserError(
            f"--{name}={text} is not valid: give numbers with commas between."
        ) from None


def _define_fields(values: FlagValues) -> list[str]:
    """Defines `--config.FIELD` for each field, and returns the flags that can be true or false."""
    from pdlm.config import Config, settings  # It brings JAX, which `--help` need not wait for.

    fields = list(settings(Config()))
    for one in fields:
        define = _DEFINE[bool if one.types == (bool,) else str]
        define(f"config.{one.name}", None, one.facts.doc, flag_values=values)
    return [f"--config.{one.name}" for one in fields if bool in one.types]


def _field_help(preset: str) -> list[str]:
    from pdlm.config import load_config, settings

    lines = [f"Fields, with their values in {preset}:"]
    for one in settings(load_config(preset)):
        choices = f": {', '.join(one.choices)}" if one.choices else ""
        value = str(one.value).lower().replace(" ", "").strip("()")
        lines.append(f"  {f'{one.name}={value}':<38}{one.facts.doc}{choices}")
    return lines
