"""Training in plain torch on transformers' models, one sample at a time, with each paper's loss."""

from typing import NamedTuple

import torch
import transformers
from PIL import Image
from torch.nn.functional import logsigmoid

from tests.frameworks.ms_swift.families import model_class

STEPS, BATCH, MICRO_BATCH = 3, 4, 2
# With so large an epsilon an update follows the gradient's size, and not only its sign.
LR, EPSILON = 1e-2, 1e-2
IMAGE = {"qwen": "<|vision_start|><|image_pad|><|vision_end|>", "gemma": "<|image|>", "": ""}
IMAGE["glm"] = "<|begin_of_image|><|image|><|end_of_image|>"


class Run(NamedTuple):
    losses: list
    gradient_norms: list
    before: dict
    after: dict


def load(folder, auto=None):
    auto = auto or model_class(transformers.AutoConfig.from_pretrained(folder))
    model, report = auto.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def weights(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def train(model, rows, loss_of):
    optimizer = torch.optim.Adam(model.parameters(), LR, (0.9, 0.95), EPSILON)
    losses, norms, before = [], [], weights(model)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = loss_of(model, rows[step * BATCH : (step + 1) * BATCH])
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
    return Run(losses, norms, before, weights(model))


class Losses:
    """The loss of a global batch, for each task."""

    def __init__(self, processor, images=""):
        self.processor, self.image = processor, IMAGE[images]
        self.tokenizer = getattr(processor, "tokenizer", processor)

    def encode(self, row, answer=None):
        question, own = (message["content"] for message in row["messages"])
        answer = f"{answer or own}<|im_end|>\n"
        question = question.replace("<image>", self.image)
        text = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n{answer}"
        images = [Image.open(path) for path in row.get("images", ())]
        inputs = self.processor(
            text=text, return_tensors="pt", **{"images": images} if images else {}
        )
        return {**inputs, "use_cache": False}, len(self.tokenizer.encode(answer))

    def predictions(self, model, row, answer=None):
        """The logits for each token of the answer, and those tokens."""
        inputs, length = self.encode(row, answer)
        return model(**inputs).logits[0, -length - 1 : -1], inputs["input_ids"][0, -length:]

    def log_probabilities(self, model, row, answer=None):
        logits, tokens = self.predictions(model, row, answer)
        return logits.log_softmax(-1).gather(1, tokens[:, None])

    def sft(self, model, rows):
        return -torch.cat([self.log_probabilities(model, row) for row in rows]).mean()

    def reward(self, model, rows):
        """Bradley and Terry's, on the head's output at the last token."""

        def score(row, answer=None):
            return model.score(model.model(**self.encode(row, answer)[0]).last_hidden_state[0, -1])

        margins = [score(row) - score(row, row["rejected_response"]) for row in rows]
        return -logsigmoid(torch.cat(margins)).mean()

    def dpo(self, model, rows, frozen, beta):
        def gain(row, answer=None):
            return self._gain(model, frozen, row, answer)

        margins = [gain(row) - gain(row, row["rejected_response"]) for row in rows]
        return -logsigmoid(beta * torch.stack(margins)).mean()

    def kto(self, model, rows, frozen, beta, undesirable_weight):
        """Each micro-batch estimates the KL divergence from the answers of the rows before."""
        answers = [row["messages"][1]["content"] for row in rows]
        with torch.no_grad():
            gains = [self._gain(model, frozen, row, answers[i - 1]) for i, row in enumerate(rows)]
        divergences = torch.stack(gains).view(-1, MICRO_BATCH).mean(1).clamp(min=0)
        losses = []
        for row, divergence in zip(rows, divergences.repeat_interleave(MICRO_BATCH), strict=True):
            value = torch.sigmoid(beta * (self._gain(model, frozen, row) - divergence))
            losses.append(1 - value if row["label"] else undesirable_weight * value)
        return torch.stack(losses).mean()

    def gkd(self, model, rows, teacher, beta, temperature):
        """The generalised Jensen-Shannon divergence."""
        ours, theirs = (
            (torch.cat([self.predictions(each, row)[0] for row in rows]) / temperature).softmax(-1)
            for each in (model, teacher)
        )
        mixture = beta * theirs + (1 - beta) * ours
        terms = (
            beta * theirs * (theirs / mixture).log() + (1 - beta) * ours * (ours / mixture).log()
        )
        return terms.sum(-1).mean()

    def _gain(self, model, frozen, row, answer=None):
        now, at_first = (self.log_probabilities(m, row, answer).sum() for m in (model, frozen))
        return now - at_first
