"""Tiny random models that transformers saves, and what transformers makes of a text."""

import json

import numpy as np
import tokenizers
import torch
import transformers

import pdlm
from tests.support import toy_text

AWKWARD = ["w1 w2  w3\tw4", "  café 😀 naïve 中文 ", "w5", "Unseen, words; 12345!"]
POSITIONS = 32
_GPT2 = {"n_embd": 16, "n_head": 2, "n_layer": 2, "n_positions": POSITIONS}
_LLAMA = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "max_position_embeddings": POSITIONS,
    "rope_theta": 500.0,
}


def pieces():
    """A tokenizer of Llama 2's kind: a space put first, byte fallback, and `<s>` added."""
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=100, show_progress=False)
    learner.train_from_iterator([*toy_text(20, 0).split(), *["the model models"] * 50], trainer)
    learned = json.loads(learner.to_str())["model"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {token: id_ for id_, token in enumerate([*tokens, *learned["vocab"]])}
    merges = list(map(tuple, learned["merges"]))
    model = tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True)
    found = tokenizers.Tokenizer(model)
    normalizers, decoders = tokenizers.normalizers, tokenizers.decoders
    found.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    found.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    found.add_special_tokens(tokens[:3])
    found.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=found, bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    )


def change(path, **values):
    """Sets some keys of a JSON file."""
    path.write_text(json.dumps(json.loads(path.read_bytes()) | values))


def save_tiny(folder, architecture, seed=0, shard="1GB", tokens=300, **options):
    """GPT-2 has one token for both ends of a text. Llama has two, and spare rows in its table.

    "pieces" is a Llama with the tokenizer of `pieces`.
    """
    ends = ["<|endoftext|>"] if architecture == "gpt2" else ["<s>", "</s>"]
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator([toy_text(50, 0)], tokens, special_tokens=ends, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe._tokenizer, bos_token=ends[0], eos_token=ends[-1], pad_token=ends[0]
    )
    tokenizer.chat_template = "{{ messages }}"
    if architecture == "pieces":
        tokenizer = pieces()
    options |= {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    if architecture == "gpt2":
        config = transformers.GPT2Config(vocab_size=len(tokenizer), **_GPT2 | options)
    else:
        config = transformers.LlamaConfig(vocab_size=len(tokenizer) + 5, **_LLAMA | options)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():  # Norms of 1 and biases of 0 would hide faults.
            parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size=shard)
    tokenizer.save_pretrained(folder)
    return folder


class Peer:
    def __init__(self, name):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.bos = self.model.config.bos_token_id

    def ids(self, text):
        return self.tokenizer(text, add_special_tokens=False).input_ids

    @torch.no_grad()
    def distributions(self, inputs):
        return self.model(torch.tensor([inputs])).logits[0].double().log_softmax(-1).numpy()

    def log_probs(self, ids, window=None, stride=None, first=None):
        """Each token's, after `first` or the start token, from the first window that holds it."""
        inputs, found, start = [self.bos if first is None else first, *ids[:-1]], [], 0
        while len(found) < len(ids):
            rows = self.distributions(inputs[start:][:window])
            found += [rows[i - start, ids[i]] for i in range(len(found), start + len(rows))]
            start += stride or 0
        return np.array(found)

    def after(self, prompt, ids):
        """The log-probability of each of `ids`, after the ids that transformers gives a prompt."""
        inputs = self.tokenizer(prompt).input_ids
        rows = self.distributions([*inputs, *ids[:-1]])[len(inputs) - 1 :]
        return rows[range(len(ids)), ids]

    def greedy(self, prompt, tokens):
        inputs = torch.tensor([self.tokenizer(prompt).input_ids])
        options = {"attention_mask": torch.ones_like(inputs), "max_new_tokens": tokens}
        drawn = self.model.generate(inputs, do_sample=False, **options)[0, inputs.shape[1] :]
        return [token for token in drawn.tolist() if token != self.model.config.eos_token_id]


def write_records(path, count=60, seed=0):
    """Records whose prompt is the first two words of a toy line."""
    lines = [line.split(" ", 2) for line in toy_text(count, seed).splitlines()]
    records = [{"prompt": f"{a} {b}", "text": f" {rest}"} for a, b, rest in lines]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return records


def tuning(model, source, fields=None):
    own = {"init_from": model, "data.source": source, "batch_size": 4, "window": 16}
    own |= {"dtype": "float32", "optimizer.learning_rate": 0.01, "optimizer.warmup_steps": 2}
    return pdlm.load_config("finetune", own | (fields or {}))
