"""The formats that weights are stored in."""

COMPONENTS: dict[str, str] = {
    "gguf": "gguf:GGUF",
    "comfy": "comfy:Comfy",
}
