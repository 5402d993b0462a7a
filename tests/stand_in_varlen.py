"""torch's `varlen_attn`, which has no CPU kernel, written out from its documentation."""

from itertools import pairwise

import torch
from torch.nn.attention import varlen

from trl_shaping.trainers.speedups import packing


def varlen_attn(
    query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, scale=None, window_size=(-1, -1), enable_gqa=False
):
    """[tokens, heads, size] in and out. The window counts from the key that lines up with a query, from the end."""
    assert (cu_seq_q.dtype, cu_seq_k.dtype, cu_seq_q[-1], cu_seq_k[-1]) == (
        torch.int32,
        torch.int32,
        len(query),
        len(key),
    )
    assert (cu_seq_q.diff().max(), cu_seq_k.diff().max()) == (max_q, max_k)
    assert query.dtype == key.dtype == value.dtype
    assert enable_gqa or query.size(1) == key.size(1)
    key, value = (states.repeat_interleave(query.size(1) // key.size(1), 1) for states in (key, value))
    (left, right), attended = window_size, []
    for (a, b), (c, d) in zip(pairwise(cu_seq_q.tolist()), pairwise(cu_seq_k.tolist()), strict=True):
        ahead = (torch.arange(c - d, 0) - torch.arange(a - b, 0)[:, None]).to(query.device)
        is_seen = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
        assert is_seen.any(1).all()
        scores = torch.einsum("qhd,khd->hqk", query[a:b], key[c:d]) * (scale or query.size(2) ** -0.5)
        attended.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(~is_seen, -torch.inf).softmax(2), value[c:d]))
    return torch.cat(attended)


def install(monkeypatch, function=varlen_attn):
    monkeypatch.setattr(varlen, "varlen_attn", function)
    monkeypatch.setattr(packing, "suits_varlen", lambda device, dtypes: True)
