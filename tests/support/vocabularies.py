"""Awkward text, and llama.cpp's tokens for it from a GGUF file that holds only a vocabulary."""

import json
import re
import subprocess
from pathlib import Path

import gguf

from support.llama_cpp import FOLDER

AWKWARD = (
    "Hello world, it's 2024! I'M sure THEY'RE here, we'Ve won; don't, DON'T. 'Tis O'Reilly's.\n"
    "1 12 123 1234 12345 1234567 3.14159 1,000,000 x86_64 a  1   22    333 ٣٤٥٦ ½² \n"
    "one  two   three        eight                    twenty \t tab\t\t\n\n\n  \n \r\n\r\nend  \n"
    "def camelCaseHTTPServer(x):\n    return {'a': [x**2, x//3]}  # path/to/file\n\n\t}\n//*/\n/ ;\n\n"
    "你好\uff0c世界。日本語のテキスト、カタカナ。한국어 문장 Привет, мир! Ελληνικά naïve café Straße\n"
    "🙂🙂 👩\u200d👩\u200d👧 🇩🇪 ❤\ufe0f a\u00a0b\u3000c \u2014 “quoted” … $5 <b>bold</b>\n"
)
# In NFC, like the text above. Two of llama.cpp's patterns only approximate these marks and capitals.
MARKS = "नमस्ते दुनिया, यह हिन्दी है। สวัสดีครับ q\u0307x\u0302 مَرْحَبًا приветМир éÉcole\n"


def write_vocabulary(path, vocabulary, name="model"):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(vocabulary.model_name(name))
    for key, value in vocabulary.keys.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def llama_tokenize(path, text):
    """The ids of the text, and those at which llama.cpp says that it would stop."""
    program = Path(FOLDER, "llama-tokenize")
    command = [program, "--model", path, "--ids", "--stdin", "--no-escape"]
    done = subprocess.run(command, input=text.encode(), capture_output=True)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return json.loads(done.stdout), set(map(int, re.findall(rb"EOG token += (\d+)", done.stderr)))
