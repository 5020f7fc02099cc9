"""Files that are given as models but are something else, each named for what it is."""

import re

_EXPORT = "Export the model as ONNX or TFLite"
_KNOWN = {
    rb"version https://git-lfs": "a Git LFS pointer, not the model. Fetch the model with: git lfs pull",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--)": "a saved web page, not the model. Download the "
    "file itself, through the page's raw or download link",
    rb"PK\x03\x04.{26}[^\0]{0,200}?/data\.pkl": "a PyTorch checkpoint or TorchScript file. Save the model with "
    "torch.export.save as a .pt2 file, or export it as ONNX",
    rb"PK\x03\x04.{26}metadata\.json|\x89HDF": f"a Keras file. {_EXPORT}",
    rb"(\0\0)?PK\x03\x04": "a zip archive, not a model. Unpack it, and give the .onnx or .tflite file in it",
    rb"\x1f\x8b\x08|BZh[1-9]1AY|\xfd7zXZ|7z\xbc\xaf|\x28\xb5\x2f\xfd|Rar!|.{257}ustar[\0 ]": "an archive, not a model. "
    "Unpack it, and give the .onnx or .tflite file in it",
    rb"\x80[\x02-\x05]": f"a Python pickle, such as an old PyTorch checkpoint. {_EXPORT}",
    rb'.{4}\0\0\0\0\{"': f"a safetensors file, which holds weights but no graph. {_EXPORT}",
    rb"GGUF": f"a GGUF file. {_EXPORT}",
    rb".{4}ORTM": "in onnxruntime's own .ort format. Give the .onnx file that it was made from",
    rb'\s*\{\s*"': "JSON text, such as a configuration or a server's error. Give the model file itself",
}
_FIRST_BYTES = 1024


def other_kind_of_file(content: bytes) -> str | None:
    """What the file is and what to do about it, if its first bytes tell."""
    if content[4:8] == b"TFL3":
        return None
    start = content[:_FIRST_BYTES]
    return next((f"it is {what}" for mark, what in _KNOWN.items() if re.match(mark, start, re.DOTALL)), None)
