"""Programs that must all take one pass over the keys. Each runs under Lumora or NumPy, as `xp`."""


def peak(x):
    return x.max(axis=-1, keepdims=True)


def total(x):
    return x.sum(axis=-1, keepdims=True)


def weights(xp, s):
    return xp.exp(s - peak(s))


def normalised(p):
    return p / total(p)


def softmax(xp, s):
    return normalised(weights(xp, s))


def log_softmax(xp, s):
    return s - peak(s) - xp.log(total(weights(xp, s)))


def logsumexp(xp, s):
    if hasattr(xp, "logsumexp"):
        return xp.logsumexp(s, axis=-1, keepdims=True)
    return xp.log(total(weights(xp, s))) + peak(s)


def distance(xp, s):
    return xp.arange(s.shape[-2])[:, None] - xp.arange(s.shape[-1])


def divided_after(p, v):
    return p @ v / total(p)


def by_reciprocal(p):
    return p * (1 / total(p))


def least(x):
    return x.min(axis=-1, keepdims=True)


def softmin(xp, d):
    return normalised(xp.exp(least(d) - d))


# From the scores `s`, the values `v` and a boolean `keep` of the scores' shape.
OF_SCORES = {
    "plain": lambda xp, s, v, keep: softmax(xp, s) @ v,
    "min for max": lambda xp, s, v, keep: normalised(xp.exp(s + least(-s))) @ v,
    "softmin": lambda xp, s, v, keep: softmin(xp, s) @ v,
    "softmin, negated": lambda xp, s, v, keep: normalised(xp.exp(-(s - least(s)))) @ v,
    "negated difference": lambda xp, s, v, keep: normalised(xp.exp(-(peak(s) - s))) @ v,
    "negative scale": lambda xp, s, v, keep: normalised(xp.exp((peak(s) - s) * -0.3)) @ v,
    "negative divisor": lambda xp, s, v, keep: normalised(xp.exp((peak(s) - s) / -3)) @ v,
    "scale first": lambda xp, s, v, keep: softmax(xp, s * 0.3) @ v,
    "divisor first": lambda xp, s, v, keep: softmax(xp, s / 3) @ v,
    "scale last": lambda xp, s, v, keep: normalised(xp.exp((s - peak(s)) * 0.3)) @ v,
    "divisor last": lambda xp, s, v, keep: normalised(xp.exp((s - peak(s)) / 3)) @ v,
    "scale on both": lambda xp, s, v, keep: normalised(xp.exp(s * 0.3 - peak(s) * 0.3)) @ v,
    "divisor on both": lambda xp, s, v, keep: normalised(xp.exp(s / 3 - peak(s) / 3)) @ v,
    "divided after": lambda xp, s, v, keep: divided_after(weights(xp, s), v),
    "reciprocal": lambda xp, s, v, keep: by_reciprocal(weights(xp, s)) @ v,
    "transposed product": lambda xp, s, v, keep: (v.mT @ softmax(xp, s).mT).mT,
    "mask selected": lambda xp, s, v, keep: softmax(xp, xp.where(keep, s, -xp.inf)) @ v,
    "mask added": lambda xp, s, v, keep: softmax(xp, s + xp.where(keep, 0.0, -xp.inf)) @ v,
    "mask multiplied": lambda xp, s, v, keep: normalised(weights(xp, s) * keep) @ v,
    "weights selected": lambda xp, s, v, keep: normalised(xp.where(keep, weights(xp, s), 0)) @ v,
    "softmax selected": lambda xp, s, v, keep: xp.where(keep, softmax(xp, s), 0) @ v,
    "softmax zeroed": lambda xp, s, v, keep: xp.where(keep, 0, softmax(xp, s)) @ v,
    "dropout": lambda xp, s, v, keep: (softmax(xp, s) * keep / 0.9) @ v,
    "dropout selected": lambda xp, s, v, keep: xp.where(keep, softmax(xp, s) / 0.9, 0) @ v,
    "dropout, halved": lambda xp, s, v, keep: xp.where(keep, softmax(xp, s) / 0.5, 0) @ v,
    "reciprocal selected": lambda xp, s, v, keep: (
        xp.where(keep, by_reciprocal(weights(xp, s)), 0) @ v
    ),
    "log softmax": lambda xp, s, v, keep: xp.exp(log_softmax(xp, s)) @ v,
    "less logsumexp": lambda xp, s, v, keep: xp.exp(s - logsumexp(xp, s)) @ v,
    "less its parts": lambda xp, s, v, keep: (
        xp.exp(s - (peak(s) + xp.log(total(weights(xp, s))))) @ v
    ),
    "logsumexp": lambda xp, s, v, keep: logsumexp(xp, s),
    "tanh-capped": lambda xp, s, v, keep: softmax(xp, 30 * xp.tanh(s / 30)) @ v,
    "alibi": lambda xp, s, v, keep: softmax(xp, s - 0.25 * xp.abs(distance(xp, s))) @ v,
}
