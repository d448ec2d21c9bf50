"""The operators in NumPy float64, written for clarity and sharing no code with the package."""

import numpy as np


def stable_order(row, largest=False, where=None):
    """The indices that `where` leaves, best first."""
    indices = np.arange(len(row)) if where is None else np.flatnonzero(where)
    values = row[indices] if row.dtype.kind in "iu" else row[indices].astype(np.float64)
    if largest:  # reversing twice keeps the lower index first among equals
        return indices[::-1][np.argsort(values[::-1], kind="stable")][::-1]
    return indices[np.argsort(values, kind="stable")]


def padded_order(x, axis, largest=False, where=None):
    """Each row's order along the last axis, padded with the row's length to one more than that."""
    where = np.moveaxis(np.broadcast_to(True if where is None else where, x.shape), axis, -1)
    x = np.moveaxis(x, axis, -1)
    length = x.shape[-1]
    orders = np.full((*x.shape[:-1], length + 1), length, np.int32)
    for row in np.ndindex(x.shape[:-1]):
        order = stable_order(x[row], largest, where[row])
        orders[row][: len(order)] = order
    return orders


def values_at(x, indices, axis, filler):
    fillers = np.full((*np.moveaxis(x, axis, -1).shape[:-1], 1), filler, x.dtype)
    padded = np.concatenate([x, np.moveaxis(fillers, -1, axis)], axis)
    return np.take_along_axis(padded, indices, axis)


def kept_tokens(scores, k, mask, keep, keep_first, keep_order):
    """The indices that pruning keeps of one row."""
    valid = np.flatnonzero(mask).tolist()
    forced = [i for i in valid if keep[i] or (keep_first and i == valid[0])]
    kept = (forced + [i for i in stable_order(scores, True, mask) if i not in forced])[:k]
    return sorted(kept) if keep_order else kept


def merged_tokens(x, metric, k, sizes, mask, keep_first):
    """The tokens, their sizes and the assignment of one row."""
    valid = np.flatnonzero(mask)
    x, metric = x.astype(np.float64), metric.astype(np.float64)
    unit = metric / np.maximum(np.linalg.norm(metric, axis=1, keepdims=True), 1e-300)
    owner = {i: i for i in valid}
    if len(valid) > k:
        sources, targets = valid[2 * keep_first :: 2], valid[1::2]
        similarity = unit[sources] @ unit[targets].T
        for best in stable_order(similarity.max(1), True)[: len(valid) - k]:
            owner[sources[best]] = targets[similarity[best].argmax()]
    tokens, totals, assignment = np.zeros((k, *x.shape[1:])), np.zeros(k), np.full(len(x), k)
    for place, kept in enumerate(sorted(set(owner.values()))):
        group = [i for i in valid if owner[i] == kept]
        tokens[place] = np.average(x[group], 0, sizes[group])
        totals[place], assignment[group] = sizes[group].sum(), place
    return tokens, totals, assignment


def attention(query, key, value, allowed, scale=None, d_out=None):
    """Dense attention on [..., seq, heads, dim]: the output, the weights and the gradients."""
    query, key, value = (np.asarray(x).astype(np.float64) for x in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    group = query.shape[-2] // key.shape[-2]
    q, k, v = (
        np.swapaxes(x, -2, -3) for x in (query, key.repeat(group, -2), value.repeat(group, -2))
    )
    logits = np.where(allowed, scale * q @ k.mT, -np.inf)
    weights = np.exp(logits - logits.max(-1, keepdims=True, initial=-1e300))
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    out = np.swapaxes(weights @ v, -2, -3)
    if d_out is None:
        return out, weights, None
    d_out = np.swapaxes(np.asarray(d_out).astype(np.float64), -2, -3)
    d_weights = d_out @ v.mT
    d_logits = scale * weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True))
    d_q, d_k, d_v = (
        np.swapaxes(x, -2, -3) for x in (d_logits @ k, d_logits.mT @ q, weights.mT @ d_out)
    )
    d_k, d_v = (x.reshape(*x.shape[:-2], key.shape[-2], group, -1).sum(-2) for x in (d_k, d_v))
    return out, weights, (d_q, d_k, d_v)


def attention_weights_gradients(query, key, allowed, d_weights):
    """For the queries and the keys."""
    weights, d_weights = attention(query, key, key[..., :0], allowed)[1], np.float64(d_weights)
    d_logits = weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True))
    d_logits = d_logits.reshape(*d_logits.shape[:-3], key.shape[-2], -1, *d_logits.shape[-2:])
    grouped = np.float64(query).reshape(*query.shape[:-2], key.shape[-2], -1, query.shape[-1])
    d_query = np.einsum("...hgqk,...khd->...qhgd", d_logits, np.float64(key), optimize=True)
    d_key = np.einsum("...hgqk,...qhgd->...khd", d_logits, grouped, optimize=True)
    return [x * query.shape[-1] ** -0.5 for x in (d_query.reshape(query.shape), d_key)]


def qk_scores(query, key, allowed, scale=None):
    """[..., keys, key heads]"""
    received = attention(query, key, key[..., :0], allowed, scale)[1].sum(-2)
    return received.reshape(*received.shape[:-2], key.shape[-2], -1, key.shape[-3]).sum(-2).mT


def qk_scores_gradients(query, key, allowed, d_scores):
    """Weighing the scores is summing the output of attention whose values are those weights."""
    d_out = np.ones((*query.shape[:-1], 1))
    return attention(query, key, d_scores[..., None], allowed, d_out=d_out)[2][:2]


def csr(dense):
    """Pointers and zero-padded columns for each matrix of a boolean array."""
    indptr = np.concatenate([np.zeros_like(dense[..., :1, 0], int), dense.sum(-1).cumsum(-1)], -1)
    indices = np.zeros((*dense.shape[:-2], indptr.max(initial=0)), int)
    for matrix in np.ndindex(dense.shape[:-2]):
        columns = np.nonzero(dense[matrix])[1]
        indices[matrix][: len(columns)] = columns
    return indptr, indices


def rebuild_sources(lengths, encoder_lengths, decoder_lengths, speculative):
    """The source of each row, or None for zeros."""
    sources, start = [], 0
    for n, e, d in zip(lengths, encoder_lengths, decoder_lengths, strict=True):
        if n == 0:
            rows = [] if speculative else [None]
        elif e > 0:
            rows = [start + e - 1]
        else:
            rows = [start + i if d > 0 else None for i in range(n if speculative else 1)]
        sources += rows
        start += int(n)
    return sources


def rows_at(tokens, sources):
    rows = np.zeros((len(sources), *tokens.shape[1:]), tokens.dtype)
    for row, source in enumerate(sources):
        if source is not None:
            rows[row] = tokens[source]
    return rows


def rows_put_back(rows, sources, length):
    """The transpose of `rows_at`, for distinct sources."""
    tokens = np.zeros((length, *rows.shape[1:]), rows.dtype)
    for row, source in zip(rows, sources, strict=True):
        if source is not None:
            tokens[source] = row
    return tokens


def pack(x, mask, size, fill=0):
    """The tokens, segments, positions and offsets."""
    segment_ids, positions = np.nonzero(mask)[0], (mask.cumsum(1) - 1)[mask]

    def resized(values, fill):
        tail = np.full((size, *values.shape[1:]), fill, values.dtype)
        return np.concatenate([values, tail])[:size]

    labels = resized(segment_ids, -1), resized(positions, -1), np.append(0, mask.sum(1).cumsum())
    return resized(x[mask], fill), *(label.astype(np.int32) for label in labels)


def unpack(tokens, mask, fill=0, beyond=np.nan):
    x = np.full(mask.shape + tokens.shape[1:], fill, tokens.dtype)
    missing = np.full((max(mask.sum() - len(tokens), 0), *tokens.shape[1:]), beyond)
    x[mask] = np.concatenate([tokens[: mask.sum()], missing.astype(tokens.dtype)])
    return x


def rank_attention(x, table, kernel, d_out):
    """The output, and the gradients for x and the kernel."""
    x, kernel, d_out = (np.asarray(a).astype(np.float64) for a in (x, kernel, d_out))
    out, d_x, d_kernel = np.zeros_like(d_out), np.zeros_like(x), np.zeros_like(kernel)
    table = np.asarray(table)
    for own, rank in np.ndindex(kernel.shape[:2]):
        i, slot = np.nonzero((table[:, :1] == own + 1) & (table[:, 1::2] == rank + 1))
        j = table[i, 2 + 2 * slot]
        np.add.at(out, i, x[j] @ kernel[own, rank])
        np.add.at(d_x, j, d_out[i] @ kernel[own, rank].T)
        d_kernel[own, rank] = x[j].T @ d_out[i]
    return out, d_x, d_kernel
