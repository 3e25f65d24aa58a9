import json
import os
import shutil

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tests.inputs import embed, tiny_bert, tiny_clip, write_files, write_jsonl
from tests.support import hub_file
from wsi_features import WsiFeaturesError, prompt_file
from wsi_features.base.errors import RunError
from wsi_features.store.prompt_files import prompt_name

T5 = "google-t5/t5-small"
TEXTS = ["a photo of a cat and a dog", "the tumour " * 60, "", " "]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return tiny_clip(tmp_path_factory.mktemp("clip"))


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny_bert(tmp_path_factory.mktemp("bert"))


def embed_texts(tmp_path, encoder, **options):
    """Return our sequences and pooled vectors of TEXTS, and the run's notes. Every run adds the last two texts."""
    path = write_jsonl(tmp_path / "p.jsonl", [{"prompt": text} for text in TEXTS[:2]])
    _, notes = embed("prompts", f"hf:{encoder}", jsonl=path, out=tmp_path / "out", **options)
    files = [torch.load(prompt_file(tmp_path / "out", text), weights_only=True) for text in TEXTS]
    assert [file["prompt"] for file in files] == TEXTS
    sequences = torch.stack([file["prompt_embeds"] for file in files])
    pooled = torch.stack([file["pooled_prompt_embeds"] for file in files])
    return sequences, pooled, notes


def reference(model_class, place, length, masked=True):
    """Return what transformers makes of TEXTS, and the mean of each text's tokens without its padding."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(place)
    tokens = tokenizer(TEXTS, padding="max_length", truncation=True, max_length=length, return_tensors="pt")
    with torch.no_grad():
        output = model_class.from_pretrained(place)(tokens.input_ids, tokens.attention_mask if masked else None)
    means = []
    for hidden, mask in zip(output.last_hidden_state, tokens.attention_mask, strict=True):
        means.append(hidden[mask == 1].mean(0))
    return output, torch.stack(means)


def assert_close(got, wanted):
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)


def test_t5_with_real_weights(tmp_path):
    hub_file(T5)
    sequences, pooled, _ = embed_texts(tmp_path, T5)
    output, means = reference(transformers.T5EncoderModel, T5, 512)
    assert_close(sequences, output.last_hidden_state)
    assert_close(pooled, means)


def test_clip_is_padded_to_its_own_limit(tmp_path, clip):
    sequences, pooled, notes = embed_texts(tmp_path, clip)
    output, _ = reference(transformers.CLIPTextModel, clip, 77)
    assert_close(sequences, output.last_hidden_state)
    assert_close(pooled, output.pooler_output)
    assert "longer than 77 tokens" in notes

    with pytest.raises(RunError, match="at most 77 tokens"):
        embed_texts(tmp_path, clip, max_length=78)


def test_bert_alone_and_with_another_model_for_the_pooled_vector(tmp_path, bert, clip):
    bert_output, _ = reference(transformers.BertModel, bert, 16)
    sequences, pooled, _ = embed_texts(tmp_path, bert, max_length=16, pooling="cls")
    assert_close(sequences, bert_output.last_hidden_state)
    assert_close(pooled, bert_output.last_hidden_state[:, 0])

    shutil.rmtree(tmp_path / "out")
    sequences, pooled, _ = embed_texts(tmp_path, bert, max_length=16, pooled_encoder=f"hf:{clip}")
    clip_output, _ = reference(transformers.CLIPTextModel, clip, 77)
    assert_close(sequences, bert_output.last_hidden_state)
    assert_close(pooled, clip_output.pooler_output)


def test_a_flux_style_folder_or_repository_is_run_as_flux_runs_it(tmp_path, clip, monkeypatch):
    hub_file(T5)
    flux = tmp_path / "flux"
    index = {"_class_name": "FluxPipeline"}
    for end, model_class, place in (("", transformers.CLIPTextModel, clip), ("_2", transformers.T5EncoderModel, T5)):
        model_class.from_pretrained(place).save_pretrained(flux / f"text_encoder{end}", max_shard_size="80MB")
        transformers.AutoTokenizer.from_pretrained(place).save_pretrained(flux / f"tokenizer{end}")
        index[f"text_encoder{end}"] = ["transformers", model_class.__name__]
    (flux / "model_index.json").write_text(json.dumps(index))

    sequences, pooled, _ = embed_texts(tmp_path, flux, max_length=40)
    t5_output, _ = reference(transformers.T5EncoderModel, T5, 40, masked=False)
    clip_output, _ = reference(transformers.CLIPTextModel, clip, 77, masked=False)
    assert_close(sequences, t5_output.last_hidden_state)
    assert_close(pooled, clip_output.pooler_output)

    repository = write_files(tmp_path / "hub" / "models--lab--flux", {"refs/main": b"0" * 40})
    shutil.copytree(flux, repository / "snapshots" / ("0" * 40), copy_function=os.link)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    shutil.rmtree(tmp_path / "out")
    from_repository, _, _ = embed_texts(tmp_path, "lab/flux", max_length=40)
    assert_close(from_repository, sequences)


def test_templates_repeats_the_index_and_a_text_that_cannot_be_encoded(tmp_path, bert):
    records = [
        {"PLACEHOLDER_prompts": ["PLACEHOLDER", "of PLACEHOLDER"], "subjects": ["a cat", "a dog"]},
        {"PLACEHOLDER_prompts": "the PLACEHOLDER", "subjects": "cat"},
        {"prompt": "the cat"},
        {"prompt": "cut \ud83d"},
    ]

    (outcome,), _ = embed("prompts", bert, jsonl=write_jsonl(tmp_path / "p.jsonl", records), out=tmp_path, max_length=8)
    assert outcome.embedded == 5
    assert outcome.lost == 1

    index = json.loads((tmp_path / "index.json").read_text())
    assert list(index) == ["a cat and a dog", "of a cat and a dog", "the cat", "cut \ud83d", "", " "]
    assert index[""] == "negative_embeds.pth"
    assert index[" "] == "space_prompt.pth"
    assert index["the cat"].startswith("the_cat-")
    assert prompt_file(tmp_path, "the cat").name == index["the cat"]
    with pytest.raises(WsiFeaturesError, match="does not hold the prompt 'The cat'"):
        prompt_file(tmp_path, "The cat")


@given(st.text(max_size=400), st.sampled_from([str.upper, str.strip, lambda text: text + "!", lambda text: text * 2]))
def test_names_fit_and_differ_even_where_case_is_ignored(text, change):
    name = prompt_name(text)
    assert len(name.encode()) < 120
    assert "/" not in name
    assert name[0] not in ".-"

    changed = change(text)
    names_clash = name.casefold() == prompt_name(changed).casefold()
    assert names_clash == (text == changed)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "a"}, "line 2: the record has no prompt"),
        ({"prompt": 7}, "line 2: prompt is"),
        ({"PLACEHOLDER_prompts": "a PLACEHOLDER"}, "line 2: subjects is missing"),
    ],
)
def test_a_wrong_record_stops_the_run(tmp_path, record, message):
    with pytest.raises(RunError, match=message):
        embed("prompts", "hf:none", jsonl=write_jsonl(tmp_path / "p.jsonl", [{"prompt": "a"}, record]), out=tmp_path)


def test_a_model_that_lacks_its_vocabulary_or_its_weights_is_refused(tmp_path, bert, clip):
    with pytest.raises(RunError, match="does not fit"):
        embed_texts(tmp_path, bert, weights=[str(clip / "model.safetensors")])

    shutil.copytree(bert, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer.json", "vocab.txt"))
    with pytest.raises(RunError, match=r"has no tokenizer\.json"):
        embed_texts(tmp_path, tmp_path / "bare")
