"""Seeded random row functions, whose values stay moderate."""

import random

from rowwise_tools import FLOATS

PARAMETERS = "x: T[..., D], y: T[..., D], w: T[D], s: T[...], i: i32[...], k: int = 2, c: float = 0.75"
ROWS = [
    "{r} + {r}", "{r} * {r}", "{r} - {s}", "{r} / (1 + {s} * {s})", "{s} / (2 + np.sin({r}))", "np.tanh({r})",
    "np.exp(-abs({r}))", "np.sqrt(1 + {r} ** 2)", "np.where({r} > {s}, {r}, {s})", "np.maximum({r}, {s})",
    "np.clip({r}, -0.5, 0.8)", "{r}[::-1]", "np.concatenate([{r}[k:], {r}[:k]])",
    "{r} * np.cos(np.arange(len(x)))", "np.concatenate([{r}[1::2], {r}[::2]])", "({r} if {s} > 0.1 else {r})",
    "np.logaddexp({r}, {s})", "np.where(({r} > -0.3) & (np.arange(len(x)) != i), {r}, 0.0)",
    "np.concatenate([{r}[:-1], np.full(1, {s})])",
]  # fmt: skip
SCALARS = [
    "np.tanh({r}.sum())", "{r}.mean()", "{r}.max()", "np.min({r})", "{r}.var()", "np.dot({r}, {r}) / len(x)",
    "{r}[i]", "{r}[-1]", "{s} * {s}", "{s} + c", "np.cos({s})", "{r}[1::k].mean()", "({s} if i > 1 else {s})",
    "np.log(np.exp({r} - {r}.max()).mean() + 1)", "({r} > 0.2).mean()",
]  # fmt: skip


def program(seed):
    draw = random.Random(seed)
    names = {"r": ["x", "y", "w"], "s": ["s"]}

    def filled(pattern):
        for kind, known in names.items():
            while f"{{{kind}}}" in pattern:
                pattern = pattern.replace(f"{{{kind}}}", draw.choice(known[-4:]), 1)
        return pattern

    lines = []
    for step in range(draw.randint(3, 9)):
        kind = draw.choice("rrs")
        lines.append(f"v{step} = {filled(draw.choice(ROWS if kind == 'r' else SCALARS))}")
        names[kind].append(f"v{step}")
        if draw.random() < 0.1:
            lines.append(filled("if {s} > 0.3: return {r}, {s}"))
    lines.append(f"return {names['r'][-1]}, {names['s'][-1]}")
    signature = f"f{seed}({PARAMETERS}) -> (a: T[..., D], b: T[...]){FLOATS}"
    return f"@dlop.rowwise({signature!r})\ndef f{seed}(x, y, w, s, i, k, c):\n" + "".join(
        f"    {line}\n" for line in lines
    )
