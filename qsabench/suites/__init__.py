"""The built-in benchmarks, written with the public API."""

# Each suite's module and benchmark. They are named, not imported, so that looking one up needs no MLX.
# In a benchmark's place may stand a function of the --set values that gives several.
SUITES = {
    "attention": ("attention", "attention"),
    "attention-prepare": ("attention", "attention_prepare"),
    "attention-layout": ("attention", "attention_layout"),
    "projection": ("projection", "projection"),
    "mpp": ("mpp", "mpp"),
    "layers": ("layers", "layers"),
    "block": ("block", "block"),
    "silu-mul-fp8": ("silu_mul_fp8", "silu_mul_fp8"),
    "model": ("model", "model_benchmarks"),
    "qsa-select": ("qsa_select", "qsa_select"),
    "qsa-attention": ("qsa_attention", "qsa_attention"),
}
