"""The formats that weights are stored in."""

COMPONENTS: dict[str, str] = {
    "sdnq": "sdnq:SDNQ",
    "gguf": "gguf:GGUF",
    "comfy": "comfy:Comfy",
}
