"""A table of terms, each beside the same thing in plain PyTorch, for one sample."""

import torch
import torch.nn.functional as F

DECLARATIONS = """
input a: real  input x, y: real[5]  input M: real[4, 5]  input S: real[T, 5]  input big: real[1500]
input k: int  input idx: int[3]  input many: int[20]  input mask: bool[5]
param W: real[5, 2]  param s = 1.5
const C = [[0, 1], [3, 1]]  const WEIGHTS = [0.1, 0.2, 0.3, 0.4, 0.5]
"""
WEIGHTS = [0.1, 0.2, 0.3, 0.4, 0.5]
C = [[0, 1], [3, 1]]


def inputs(batch=3, dtype=torch.float32):
    shapes = {"a": [], "x": [5], "y": [5], "M": [4, 5], "S": [3, 5], "big": [1500]}
    data = {name: torch.randn(batch, *shape, dtype=dtype) for name, shape in shapes.items()}
    data["k"] = torch.randint(-4, 4, [batch])
    data["idx"], data["many"] = (torch.randint(0, 4, [batch, n]) for n in (3, 20))
    data["mask"] = torch.tensor([True, False, True, False, True]).roll(1).expand(batch, 5).clone()
    data["mask"][0, 2] = True
    return data, {"W": torch.randn(5, 2, dtype=dtype), "s": torch.tensor(1.5, dtype=dtype)}


# The right side is evaluated with one sample's tensors in scope.
TERMS = {
    "x + y - a * s": "x + y - a * s",
    "-x / (2 + abs(y))": "-x / (2 + y.abs())",
    "1 / x + x / 3": "1 / x + x / 3",
    "x % 0.7 + a % (1 + abs(y))": "x % 0.7 + a % (1 + y.abs())",
    "x ** 2 + x ** 3 + abs(x) ** y + 2 ** x": "x**2 + x**3 + x.abs() ** y + 2**x",
    "exp(x) + log(abs(y)) + sqrt(abs(x))": "x.exp() + y.abs().log() + x.abs().sqrt()",
    "relu(x) + sigmoid(y) + tanh(x) + log(sigmoid(x))": "x.relu() + y.sigmoid() + x.tanh() + F.logsigmoid(x)",
    "clamp(x, -0.5, 0.5) + clamp(x, y, y + 1)": "x.clamp(-0.5, 0.5) + x.clamp(y, y + 1)",
    "min(x, y) + max(x, 0.0, a)": "x.minimum(y) + x.relu().maximum(a)",
    "x * detach(x)": "x * x.detach()",
    "x * WEIGHTS": "x * x.new_tensor(WEIGHTS)",
    "M * x + a": "M * x + a",
    "x + real(k) + k % 3 + idx[0] * 2 - -k": "x + k + k % 3 + idx[0] * 2 + k",
    "x * real(x > 0 and not mask or y <= x)": "x * (((x > 0) & ~mask) | (y <= x))",
    "x * real(idx[0] != k -> mask)": "x * ((idx[0] == k) | mask)",
    "a * real(exists i in range(5): x[i] > 1) + real(forall t in y: t < 1)": "a * (x > 1).any() + (y < 1).all()",
    "sum(M) + mean(x) + min(M) + max(y)": "M.sum() + x.mean() + M.min() + y.max()",
    "sum(M, 0) + mean(M, axis=0) + min(M, axis=0) * max(M, axis=-2)": "M.sum(0) + M.mean(0) + M.amin(0) * M.amax(0)",
    "norm1(x) + norm2(M) + normInf(y)": "x.norm(1) + M.norm() + y.abs().max()",
    "norm1(M, 1) + norm2(M, 1) + normInf(M, 1)": "M.norm(1, 1) + M.norm(2, 1) + M.abs().amax(1)",
    "‖x‖∞ + ‖y‖₁ + ‖x - y‖": "x.abs().max() + y.norm(1) + (x - y).norm()",
    "softmax(M) + softmax(M, 0) + log_softmax(M)": "M.softmax(1) + M.softmax(0) + M.log_softmax(1)",
    "log(sum(softmax(x)[C], 1))": "x.softmax(0)[torch.tensor(C)].sum(1).log()",
    "kl(softmax(x), softmax(y))": "(x.softmax(0) * (x.log_softmax(0) - y.log_softmax(0))).sum()",
    "cross_entropy(softmax(x), softmax(y))": "-(x.softmax(0) * y.log_softmax(0)).sum()",
    "x[argmax(y)] + argmax(M) + M[argmax(M, 0), 0]": "x[y.argmax()] + M.argmax() + M[M.argmax(0), 0]",
    "x @ y + M @ x": "x @ y + M @ x",
    "M @ W + x @ W": "M @ W + x @ W",
    "concat(x, M[0], a, [1, 2])": "torch.cat([x, M[0], a[None], x.new_tensor([1, 2])])",
    "concat([M, M * M], axis=1)": "torch.cat([M, M * M], 1)",
    "[[a, 1], [x[0], a * a]]": "torch.stack([a, a**0, x[0], a * a]).view(2, 2)",
    "reshape(M, [2, -1]) * reshape(concat(x, y), 1, 10)": "M.reshape(2, -1) * torch.cat([x, y])",
    "x[1:] - x[:-1] + x[-1]": "x[1:] - x[:-1] + x[-1]",
    "M[::2, 1::2] * M[1:3, 3:100]": "M[::2, 1::2] * M[1:3, 3:]",
    "x[::-1] + M[-1, ::-1]": "x.flip(0) + M[-1].flip(0)",
    "x[:, None] * y[None, :]": "x[:, None] * y",
    "M[..., 2] * M[k, 1] + x[k]": "M[:, 2] * M[k, 1] + x[k]",
    "M[k]": "M[k]",
    "M[:, idx] * M[idx, idx]": "M[:, idx] * M[idx, idx]",
    "M[many] * x[many, None]": "M[many] * x[many, None]",
    "M[C, k]": "M[torch.tensor(C), k]",
    "W[k] * a + W[idx]": "W[k] * a + W[idx]",
    "x[[true, false, true, false, false]]": "x[[0, 2]]",
    "sum(x[mask] * y[mask]) + mean(x[mask]) + max(y[mask])": "(x * y)[mask].sum() + x[mask].mean() + y[mask].max()",
    "norm2(M[:, mask]) + sum(softmax(x[mask]) * y[mask])": "M[:, mask].norm() + x[mask].softmax(0) @ y[mask]",
    "sum(x[:k]) + sum(y[idx[0]:])": "x[:k].sum() + y[idx[0] :].sum()",
    "softmax(S, 0) + mean(S) * T": "S.softmax(0) + S.mean() * len(S)",
    "S[1:] - S[:-1] + S[-1] + max(S, axis=0)": "S[1:] - S[:-1] + S[-1] + S.amax(0)",
    "concat(S[::2], M, S[:2])": "torch.cat([S[::2], M, S[:2]])",
    "reshape(S, -1)[idx] + normInf(S)": "S.flatten()[idx] + S.abs().max()",
    "S @ W": "S @ W",
    "softmax(big)[::7] * norm2(big)": "big.softmax(0)[::7] * big.norm()",
    "sum(reshape(big, 750, 2), 1) * sum(big)": "big.view(750, 2).sum(1) * big.sum()",
    "sum(big[:, None] * x, 1)[3:]": "(big[:, None] * x).sum(1)[3:]",
    "sin(pi * x) * cos(y) + tan(tanh(x)) + atan2(x, y) + atan2(a, -1)": "(torch.pi * x).sin() * y.cos() + x.tanh().tan() + x.atan2(y) + a.atan2(-a**0)",
    "floor(3 * x) * y + round(3 * y) + sign(x) * sign(k) + where(x > y, x * a, 2)": "(3 * x).floor() * y + (3 * y).round() + x.sign() * k.sign() + torch.where(x > y, x * a, 2)",
    "one_hot(idx, 4) @ M + cumsum(x) * dot(x, y) + cumsum(M.T, 1)[:, k] + cumsum(idx)[:, None]": "M[idx] + x.cumsum(0) * (x @ y) + M.cumsum(0)[k] + idx.cumsum(0)[:, None]",
    "sort(M, axis=0)[1:] * sort(x) + cumsum(S, 0)[-1] + transpose(rotate(M[:, 1:], 90))[1:, :1]": "M.sort(0)[0][1:] * x.sort()[0] + S.sum(0) + M[:, 1:].rot90().T[1:, :1]",
}


def reference(text, data, shared):
    names = {"torch": torch, "F": F, "C": C, "WEIGHTS": WEIGHTS, **shared}
    samples = [{name: value[i] for name, value in data.items()} for i in range(len(data["a"]))]
    return torch.stack([eval(TERMS[text], names | sample) for sample in samples])
