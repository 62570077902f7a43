"""Rules whose samples are large: a declaration, a formula, and the shape of a batch."""

LARGE_SAMPLES = [
    ("input v: logits[T, 50257]", "forall t in range(T): v[t].p[3] <= 0.5", [8, 1024, 50257]),
    ("input v: logits[50000]", "forall k in range(50000): v.p[k] <= 0.5", [4, 50000]),
    ("input v: logits[512, 512, 19]", "v.p[1:] - v.p[:-1] <= 0.5", [2, 512, 512, 19]),
    ("input v: real[3, 1024, 1024]", "mean(v, axis=0) <= max(v) - norm2(v)", [1, 3, 1024, 1024]),
    ("input v: real[T]", "forall i in range(T), j in range(i + 1, T): v[i] <= v[j]", [2, 4096]),
]
