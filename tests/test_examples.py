import re

import numpy as np
import pytest

from tests.conftest import CUDA
from tests.support.command_line import ROOT, python


def embed(*arguments):
    return python(ROOT / "examples" / "embed_sentences.py", *arguments)


@pytest.fixture(scope="module")
def downloaded():
    hub = pytest.importorskip("huggingface_hub")
    try:
        for name in ("tokenizer.json", "onnx/model.onnx"):
            hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", name)
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_minilm_matches_onnx_runtime_and_pairs_related_sentences(downloaded, device):
    done = embed("--target", device, "--opt-level", "0")
    assert done.status == 0, done.err
    assert float(re.search(r"ONNX Runtime: (\S+)", done.out)[1]) <= 1e-4
    rows = re.findall(r"^ +\d((?: +-?\d\.\d\d){6})", done.out, re.MULTILINE)
    similarity = np.array([row.split() for row in rows], float)
    assert (similarity - 2 * np.eye(6)).argmax(axis=1).tolist() == [1, 0, 3, 2, 5, 4]


def test_a_folder_without_the_model_is_named(tmp_path):
    done = embed("--model-dir", tmp_path)
    assert done.status == 1
    assert done.err.endswith(f"error: {tmp_path / 'model.onnx'} does not exist\n")


@pytest.mark.thorough
@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_the_chats_greedy_tokens_are_those_of_transformers(device, tmp_path):
    transformers = pytest.importorskip("transformers")
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    questions = ["Tell me a long story about a lighthouse.", "Now explain how its lamp works."]
    messages, expected = [], ""
    for question in questions:
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        answer = model.generate(**prompt, max_new_tokens=50, min_new_tokens=50, do_sample=False)
        messages.append({"role": "assistant", "content": tokenizer.decode(answer[0, -50:])})
        expected += messages[-1]["content"] + "\n"
    flags = "--target", device, "--opt-level", "0", "--max-new-tokens", "50"
    done = python(ROOT / "examples" / "chat.py", *questions, *flags, "--model", tmp_path / "m.onnx")
    assert (done.status, done.out) == (0, expected), done.err
