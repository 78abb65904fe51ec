"""Writes the coefficients of the vector layer's functions, which it fits by Remez's exchange."""

import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import mpmath as mp
import numpy as np

mp.mp.dps = 60
HEADER = Path(__file__).resolve().parents[1] / "include/dlop/plugin/simd/polynomials.hpp"
Function = Callable[[mp.mpf], mp.mpf]


class Fit(NamedTuple):
    comment: str
    value: Function
    weight: Function  # by which its error becomes the relative error of the result
    ranges: tuple[tuple[float, float], tuple[float, float]]  # for f32, and for f64
    counts: tuple[int, int]


def of_square(function: Function) -> Function:
    return lambda z: function(mp.sqrt(z))


def scaled_erfc(t: mp.mpf) -> mp.mpf:
    x = 3 * (1 + t) / (1 - t)
    return (1 + 2 * x) * mp.exp(x * x) * mp.erfc(x) - 1


FITS = {
    "Expm1": Fit(
        "expm1(r) = r + r^2 P(r)",
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: r**2 / abs(mp.expm1(r)),
        ((-0.347, 0.347),) * 2,
        (5, 11),
    ),
    "Log": Fit(
        "log((1 + s) / (1 - s)) = 2 s + s^3 P(s^2)",
        of_square(lambda s: 2 * (mp.atanh(s) - s) / s**3),
        lambda z: z / 2,
        ((0, 0.0295),) * 2,
        (3, 7),
    ),
    "Sin": Fit(
        "sin(r) = r + r^3 P(r^2)",
        of_square(lambda r: (mp.sin(r) - r) / r**3),
        lambda z: z,
        ((0, 0.62),) * 2,
        (3, 6),
    ),
    "Cos": Fit(
        "cos(r) = 1 + r^2 P(r^2)",
        of_square(lambda r: (mp.cos(r) - 1) / r**2),
        lambda z: z,
        ((0, 0.62),) * 2,
        (4, 7),
    ),
    "Atan": Fit(
        "atan(a) = a + a^3 P(a^2)",
        of_square(lambda a: (mp.atan(a) - a) / a**3),
        lambda z: z,
        ((0, 1),) * 2,
        (8, 20),
    ),
    "Erf": Fit(
        "erf(x) = 1 - exp(-x - x P(x))",
        lambda x: -mp.log(mp.erfc(x)) / x - 1,
        lambda x: x * mp.erfc(x) / mp.erf(x),
        ((0, 4), (0, 6)),
        (10, 23),
    ),
    "Erfc": Fit(
        "erfc(x) = exp(-x^2) (1 + P((x - 3) / (x + 3))) / (1 + 2 x)",
        scaled_erfc,
        lambda t: 1,
        ((-1, 0.55), (-1, 0.81)),
        (10, 23),
    ),
}


def minimax(xs: list[mp.mpf], ys: list[mp.mpf], weights: list[mp.mpf], powers: range) -> list[mp.mpf]:
    """The coefficients of these powers that make the greatest weighted error least, and then that error."""
    count = len(powers)
    points = [round((at + 0.5) * (len(xs) - 1) / (count + 1)) for at in range(count + 1)]
    for _ in range(20):
        rows = [[*(xs[i] ** k for k in powers), (-1) ** n / weights[i]] for n, i in enumerate(points)]
        *found, level = mp.lu_solve(rows, [ys[i] for i in points])
        errors = [
            w * (y - mp.polyval(found[::-1], x) * x**powers.start)
            for x, y, w in zip(xs, ys, weights, strict=True)
        ]
        peaks: list[int] = []
        for i, error in enumerate(errors):
            if not peaks or (error > 0) != (errors[peaks[-1]] > 0):
                peaks.append(i)
            elif abs(error) > abs(errors[peaks[-1]]):
                peaks[-1] = i
        while len(peaks) > count + 1:
            peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
        worst = max(map(abs, errors))
        if len(peaks) <= count or worst < 1.01 * abs(level):
            break
        points = peaks
    return [*found, worst]


def coefficients(fit: Fit, which: int) -> list[float]:
    """Where the range starts at 0, the first are rounded before the rest are fitted to make up for that."""
    (low, high), count, dtype = fit.ranges[which], fit.counts[which], (np.float32, np.float64)[which]
    xs = [low + (high - low) * mp.sin(mp.pi * (i + 0.5) / 1200) ** 2 for i in range(600)]
    ys, weights = [*map(fit.value, xs)], [*map(fit.weight, xs)]
    fixed: list[float] = []
    while len(fixed) < count:
        *found, error = minimax(xs, ys, weights, range(len(fixed), count))
        for each in found[: 1 if low == 0 and len(fixed) < 4 else count]:
            fixed.append(float(dtype(each)))
            ys = [y - fixed[-1] * x ** (len(fixed) - 1) for x, y in zip(xs, ys, strict=True)]
    error = max(abs(y * w) for y, w in zip(ys, weights, strict=True))
    print(f"{fit.comment}, {dtype.__name__}: off by {float(error / np.finfo(dtype).eps):.2f} epsilons")
    return fixed


def erf_pieces() -> str:
    """Piece n is a polynomial in x - n * width. The first has no constant term, and the last is just 1."""
    width, rows = float(np.float32(4 / 15)), []
    for n in range(15):
        low, high = -0.501 * width * (n > 0), 0.501 * width
        ts = [low + (high - low) * mp.sin(mp.pi * (i + 0.5) / 400) ** 2 for i in range(200)]
        ys = [mp.erf(n * width + t) for t in ts]
        fixed = [0] * (n == 0)
        found = minimax(ts, ys, [1 / y for y in ys], range(len(fixed), 6))[:-1]
        rows.append(fixed + found)
    rows.append([1, 0, 0, 0, 0, 0])
    terms = ", ".join(
        "{" + ", ".join(f"{np.float32(each)!s}f" for each in row) + "}" for row in zip(*rows, strict=True)
    )
    return f"""
// erf(x) = P_n(x - n kWidth) on [0, 4], where n is the whole number nearest to x kPerUnit. By power, and then
// by n.
struct ErfPieces {{
static constexpr float kPerUnit = 3.75f, kWidth = {np.float32(width)!s}f;
static constexpr float kTerms[6][16] = {{{terms}}};
}};
"""


def main() -> None:
    text = """// Minimax polynomials, from the constant term up. scripts/fit_polynomials.py writes this file.
// IWYU pragma: private, include <dlop/simd.hpp>
#ifndef DLOP_PLUGIN_SIMD_POLYNOMIALS_HPP_
#define DLOP_PLUGIN_SIMD_POLYNOMIALS_HPP_

namespace dlop::simd::detail {
"""
    for name, fit in FITS.items():
        f32 = ", ".join(f"{np.float32(each)!s}f" for each in coefficients(fit, 0))
        f64 = ", ".join(map(repr, coefficients(fit, 1)))
        text += f"\n// {fit.comment}\nstruct {name} {{\nstatic constexpr float kF32[] = {{{f32}}};\n"
        text += f"static constexpr double kF64[] = {{{f64}}};\n}};\n"
    text += erf_pieces()
    HEADER.write_text(
        text + "\n}  // namespace dlop::simd::detail\n\n#endif  // DLOP_PLUGIN_SIMD_POLYNOMIALS_HPP_\n"
    )
    subprocess.run(["clang-format", "-i", HEADER], check=True)


if __name__ == "__main__":
    main()
