"""The sizes of two Qwen3 models."""

from dataclasses import dataclass

TOKENS, VOCABULARY, HEADS, HEAD_SIZE = 4096, 151936, 32, 128


@dataclass(frozen=True)
class Model:
    layers: int
    hidden: int
    feed_forward: int
    key_heads: int
    #: Sequences in a step of MindSpeed-LLM's recipe, which share one step of the optimizer.
    batch: int
    experts: int = 1
    top_k: int = 1

    def weights_of_a_layer(self, experts: int) -> int:
        attention = 2 * (HEADS + self.key_heads) * HEAD_SIZE
        router = self.experts if self.experts > 1 else 0
        return self.hidden * (attention + router + 3 * self.feed_forward * experts)

    @property
    def parameters(self) -> int:
        return self.layers * self.weights_of_a_layer(self.experts) + 2 * VOCABULARY * self.hidden

    @property
    def flops(self) -> float:
        """Of a micro-batch. Causal attention has 2 products forward and 5 backward, each halved."""
        weights = self.layers * self.weights_of_a_layer(self.top_k) + VOCABULARY * self.hidden
        return 6 * TOKENS * weights + self.layers * 7 * TOKENS**2 * HEADS * HEAD_SIZE


MODELS = {
    "dense": Model(36, 4096, 12288, key_heads=8, batch=64),
    "moe": Model(48, 2048, 768, key_heads=4, batch=256, experts=128, top_k=8),
}
