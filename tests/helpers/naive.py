"""Slow and obvious float64 versions of the primitives, as oracles."""

import itertools

import numpy as np


def assert_close(found, wanted, tolerance=1e-4):
    """The conformance cases' measure: the error's norm, relative to the expected array's."""
    found, wanted = np.asarray(found, np.float64), np.asarray(wanted, np.float64)
    assert found.shape == wanted.shape
    assert np.linalg.norm((found - wanted).ravel()) <= tolerance * max(np.linalg.norm(wanted.ravel()), 1e-3)


def convolution(x, w, dy, window, groups):
    """The result, and the gradients of x and w for a top diff dy, one tap of the kernel at a time."""
    x, w, dy = (np.asarray(a, np.float64) for a in (x, w, dy))
    size = dy.shape[2:]
    margins = [(p, p + s + e) for p, s, e in zip(window.pad, window.stride, window.extent)]
    padded = np.pad(x, [(0, 0), (0, 0), *margins])
    y, dx, dw = np.zeros_like(dy), np.zeros_like(padded), np.zeros_like(w)
    inputs, outputs = w.shape[1], len(w) // groups
    for g, tap in itertools.product(range(groups), np.ndindex(*window.kernel)):
        ins, outs = slice(g * inputs, (g + 1) * inputs), slice(g * outputs, (g + 1) * outputs)
        spans = zip(tap, window.dilation, window.stride, size)
        seen = (slice(None), ins, *(slice(t * d, t * d + s * n, s) for t, d, s, n in spans))
        taps = (outs, slice(None), *tap)
        y[:, outs] += np.einsum("nc...,kc->nk...", padded[seen], w[taps])
        dx[seen] += np.einsum("nk...,kc->nc...", dy[:, outs], w[taps])
        summed = [0, *range(2, x.ndim)]
        dw[taps] = np.tensordot(dy[:, outs], padded[seen], (summed, summed))
    return y, dx[(..., *(slice(p, p + n) for p, n in zip(window.pad, x.shape[2:])))], dw


def pooling(x, dy, window, factors=None):
    """Max pooling, or with factors, sum pooling: the result and the gradient."""
    y, dx = np.zeros(dy.shape), np.zeros(x.shape)
    for n, c, i, j in np.ndindex(*dy.shape):
        starts = [o * s - p for o, s, p in zip((i, j), window.stride, window.pad)]
        seen = (n, c, *(slice(max(a, 0), max(a + k, 0)) for a, k in zip(starts, window.kernel)))
        if factors is not None:
            y[n, c, i, j] = x[seen].sum(dtype=np.float64) * factors[i, j]
            dx[seen] += dy[n, c, i, j] * factors[i, j]
        else:
            y[n, c, i, j] = x[seen].max()
            dx[seen][np.unravel_index(x[seen].argmax(), x[seen].shape)] += dy[n, c, i, j]
    return y, dx


def lrn(x, dy, size, alpha, beta, k):
    channels = np.arange(x.shape[1])
    near = np.abs(channels[:, None] - channels) <= size // 2
    x = x.astype(np.float64)
    scale = k + alpha * np.einsum("cd,nd...->nc...", near, x * x)
    y = x * scale**-beta
    return y, dy * scale**-beta - 2 * alpha * beta * x * np.einsum("cd,nd...->nc...", near, dy * y / scale)


def to_bfloat16(x):
    """The bits of the nearest numbers with eight significant ones."""
    fractions, exponents = np.frexp(x)
    nearest = np.ldexp(np.round(fractions * 256) / 256, exponents).astype(np.float32)
    return (nearest.view(np.uint32) >> 16).astype(np.uint16)


def from_bfloat16(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)
