"""The formats that weights are stored in."""

COMPONENTS: dict[str, str] = {
    "safetensors": "plain:Safetensors",
    "folder": "plain:Folder",
    "bitsandbytes": "bitsandbytes:Bitsandbytes",
    "torchao": "libraries:TorchAO",
    "quanto": "libraries:Quanto",
    "layerwise": "libraries:Layerwise",
    "sdnq": "sdnq:SDNQ",
    "gguf": "gguf:GGUF",
    "comfy": "comfy:Comfy",
    "onnx": "onnx:ONNX",
}
