"""The permutations of tokens, by a routing map and by indices."""

from __future__ import annotations

import torch
import torch_npu
from torch import Tensor

from npu_adapter.acceptance.comparison import bf16_noise, compare, margin, noise, same
from npu_adapter.acceptance.definition import check, probe
from npu_adapter.ops.fallback import missing
from npu_adapter.ops.token_permute import permute, token_of_row, unpermute


@check("the permutation of tokens and back, with even and uneven routes", "token_permute")
def token_permute() -> str:
    even = torch.zeros(33, 8, dtype=torch.bool).scatter(1, noise(33, 8).topk(3).indices, True)
    # As after token dropping, or among one rank's experts: some tokens have no row at all.
    uneven = even & (noise(33, 8) > 0)
    uneven[[0, 7]] = False
    found = margin(*_there_and_back(even), *_there_and_back(uneven))
    lacks_map = "npu_moe_token_permute_with_routing_map" in missing
    return found + "; by indices only, as this CANN takes no routing map" * lacks_map


def _there_and_back(routing: Tensor) -> tuple[float, float]:
    expert, token = routing.t().nonzero().unbind(1)

    def there(tokens: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        result = permute(tokens, routing.to("npu"), probs)
        assert result is not None and result[1] is not None
        same("the order of the rows", token_of_row(result[2], len(token)), token)
        return result[0] * result[1][:, None], result[2]

    def rows(tokens: Tensor, probs: Tensor) -> Tensor:
        return tokens[token] * probs[token, expert, None]

    def sums(tokens: Tensor, probs: Tensor) -> Tensor:
        return tokens * (probs * routing).sum(1, keepdim=True)

    inputs = {"the tokens": noise(33, 128), "the probabilities": noise(33, 8)}
    return (
        compare(lambda *x: there(*x)[0], rows, inputs),
        compare(lambda *x: unpermute(*there(*x)), sums, inputs),
    )


@probe("the token permutation pads to a capacity")
def padded_permute() -> None:
    tokens, chosen = bf16_noise(32, 128)[0], noise(4, 32).topk(8).indices
    rows = torch_npu.npu_moe_token_permute(tokens, chosen.to("npu"), padded_mode=True)[0]
    same("the rows", rows, tokens.cpu()[chosen.flatten()])
