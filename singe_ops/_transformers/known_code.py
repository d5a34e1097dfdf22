"""The code of transformers that the replacements were checked against.

A *role* is a set of functions that compute the same, named after one family that has it. To support
a new release, run `make changed-code`, and read how each function that it lists has changed. If it
still computes the same, add its fingerprint to its role.
"""

from collections.abc import Callable
from typing import Any

from singe_ops._transformers.fingerprint import fingerprint, sets_grad_mode, undecorated

# Every variant from transformers 5.17 to 5.27, oldest first.
_FINGERPRINTS = {
    # Norms
    "norm": "58297707571c",
    "olmo norm": "3d4dc74339c1 50f80a5f5dd8",
    "gemma norm": "6a13721e7a6e",
    "gemma4 norm": "fd4c28e9c613",
    "llama4 norm": "e01e7b8e8efe",
    "moshi norm": "81a71261daf5",
    "weightless norm": "897f1a99f27c",
    "unscaled norm": "6e9254a8cb13 212a9d3c0d1b",
    "unscaled norm with variance_epsilon": "f05b5c1da0a7 82c244940fae",
    "torch's layer norm": "f86fbe85d57a",
    "torch's rms norm": "cd967465007f",
    # MLPs
    "mlp": "31a407c25865 83f29ffef993",
    "phi3 mlp": "9983ac57dd88",
    "granite shared mlp": "0e7b55465cae",
    "gelu": "facc0955bf77",
    "silu": "9f971d20f729",
    # Mixtures of experts
    "experts": "e932ac1a8eae f6d8a410e50c",
    "experts' gate": "c082ed46f2b2",
    "gpt-oss experts": "869bead26c04",
    "gpt-oss gate": "f12137e88a47",
    "automatic experts": "5993834f7fbd",
    "batched experts": "92f6ac1b7a62 b1ef6bbdbadd c2683bbb2c38 e99d50d3a5a1",
    "grouped experts": "c57bbca135fc d5bbae40a9c8 6c87904a29dc ca76fc7a533f",
    "gpt-oss block": "4edaa1743d27",
    "mixtral block": "88c6b3d5d344",
    "qwen2 block": "9a6dacb35416",
    "qwen3 block": "5f686c151fb6 4dc72c6f04b6",
    "gpt-oss router": "f1b634262717",
    "mixtral router": "f2db9dc6a7e9",
    "qwen router": "1d6354d1fc6d",
    # Rotary embeddings
    "rotary tables": "ee4fb59fc4f2 5bd17ffb4503 c64a0a3a55be 95409df208e1 11c9e51d7a19",
    "gemma rotary tables": "6629f1cfcdf8 8a2eca39a292 7db10077317d",
    "gpt-oss rotary tables": "7d401d4bfb41 aa91a4df9b62 8e9f2fe44452 6d12d8cb0241",
    "olmo2 rotary tables": "39a3add3063f e4dbe8d090ef fc0b025ecd9c",
    "olmo3 rotary tables": "eef17a2080df 7715cff6b517 23885bcf40b8",
    "qwen-vl rotary tables": "7a45aa9cc6dc 6cfaace953e4 c1dcc8b12fcf",
    "qwen-vl sections": "86ad8bb9e394",
    "rope": "53b90798a8b0",
    "glm rope": "90f65e8dda4e",
    "gpt-oss rope": "743cb3790ef7",
    "olmo rope": "c2b88c064a71",
    "partial rope": "7ce189b174be 8e59959b9ace",
    "rotate half": "d40ed9bc7225",
    "rotate neighbours": "22d135354642",
    "turn halves": "cc161c88827a",
    # Attention
    "llama attention": "2572aa9ed76c",
    "llama attention with cache options": "5f38d33c63b7",
    "gemma2 attention": "4694628ddb69",
    "gemma2 attention with cache options": "2ad1c10eca20",
    "gemma3 attention": "b0e9563189f2",
    "gemma3 attention with cache options": "7722dc4b46e3",
    "gpt-oss attention": "bbcfd8a82964",
    "gpt-oss attention with cache options": "162980303a85",
    "mistral attention": "7c533fc6a9a0",
    "mistral attention with cache options": "f17be37793a2",
    "olmo2 attention": "48b29170a591",
    "olmo2 attention with cache options": "839d58c5ee84",
    "olmo3 attention": "b351f37ddee0",
    "olmo3 attention with cache options": "0e8141d48212",
    "phi3 attention": "cde7ad16b263",
    "phi3 attention with cache options": "75cde8df8406",
    "qwen2 attention": "692c26294214",
    "qwen2 attention with cache options": "4ab17907d330",
    "qwen3 attention": "ddf35648da29",
    "qwen3 attention with cache options": "d783fcc3700d",
    "qwen-vl attention": "0deb3c3a16de",
    "qwen-vl attention with cache options": "43651dc2bdfd",
    "smollm3 attention": "9ccc954b8abf",
    "smollm3 attention with cache options": "d51811077228",
    "eager": "89d3950b932b",
    "eager with a soft cap": "54222cbe6281",
    "eager with sinks": "611077f95a17",
    "sdpa": "cae53a12f5c8 edb2e78d74ab",
    "sdpa that refuses a soft cap": "ba7198872e38 c5867b4b8166 8a42f34eddfa",
    "repeat kv": "a6998e18d138",
    # Layers
    "decoder layer": "8caa6731f5af",
    "gemma decoder layer": "90b4f8d57759",
    "glm4 decoder layer": "647767aa70df",
    "gpt-oss decoder layer": "b1d17f704133",
    "granite decoder layer": "a3a5149deece",
    "olmo2 decoder layer": "608101005d02",
    "phi3 decoder layer": "9ecb345c7614",
    # Stacks of layers
    "llama model": "50dc2b9a1d1d 749a0d9d0298 53d82c1cba25 da699eb122aa",
    "gemma3 model": "491b64d644c6 a4b04f5d7c5c b4141546e2ff",
    "granite model": "892ae928243b 1a637f752280",
    "mistral model": "4dc9e727be49 01336a6c339f c2780bca380b 95ff92c81cbf",
    "qwen model": (
        "7debf4502c47 eca11bcd88e8 bae3d5e6d27e e553567f13e4 a9506f5bc3b1 499de1ad60b4 "
        "bb6b6f07658f 6a95a2140c05 dc747b8d0174 25a2ff5d0073 5b584bd56c0c 727628eae9d8 a9ccceb33d9d"
    ),
    "qwen-vl text model": "c0f674afdf63 9b64491cd0fa",
    "gemma3 multimodal model": "954ee0b52150 2f5845883b59 522db03e2b2a",
    "llava model": "169e70d7b57e d7619960e023 a5284071f78e",
    "qwen-vl model": "57d33f72fa64 6e855f299b2e 260ffb8ebad1 1912b97df3f2",
    # Models with a head
    "causal lm": "e97b24f2dfd2 81e65f5c5862 6d1e57208686",
    "gemma causal lm": "a0cb021e9d26 5bbfb4263cb0 dfbe321faf22",
    "granite causal lm": "4ef91af2701a 87b0ab64d9b6 3be591f067c0",
    "mixtral causal lm": "3ba846d4c52a d5b35d7f1fae 143b7dc4a720 25f121e0b040",
    "gemma3 multimodal lm": "f01d01c47c0e 743b5778decd cb941bb38d58",
    "llava lm": "f56dcc2ddad9 c4ed2f29b0d3 78c400d60e40",
    "qwen-vl lm": "a1fc6fc49e25 d60f5ebca188 5275393bcb68 e045bbb723d3",
    "causal loss": "836401409c03",
    "loss reduction": "c57285b7e48b",
    # Generation
    "sampling loop": "6339fe7f661c ca63e54f0551 92ffb858d316 675d840bab35",
    "gemma3 step inputs": "a3c62664bfca e188fa17b5d6",
    "phi3 step inputs": "cd62b256020d 3ed9ae72e749 f256d3539231",
    # Adapters, from peft 0.18 to 0.22
    "lora": "5135bde7c0b6",
    "lora's check": "45b013a52978",
    "lora's cast": "ee11b8f66438",
}
ROLES = {each: role for role, known in _FINGERPRINTS.items() for each in known.split()}


class UnrecognisedError(Exception):
    """A module cannot be replaced. The message says why, for the report."""


def role_of(function: Callable[..., Any]) -> str | None:
    return ROLES.get(fingerprint(function) or "")


def require(function: Callable[..., Any], *roles: str) -> str:
    """Which of the roles `function` plays. Raises `UnrecognisedError` if none."""
    name = getattr(undecorated(function), "__qualname__", type(function).__name__)
    found = fingerprint(function)
    if found is None:
        raise UnrecognisedError(f"the source of {name} cannot be read")
    role = ROLES.get(found)
    if role is None or role not in roles:
        raise UnrecognisedError(f"{name} is not code that the patch knows ({found})")
    # Some releases put those under `no_grad`. Their replacements leave gradients to the stock code.
    if sets_grad_mode(function) and not role.endswith("rotary tables"):
        raise UnrecognisedError(f"{name} has a decorator that switches gradients on or off")
    return role
