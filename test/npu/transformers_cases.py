"""transformers on the device, against the same runs on the CPU. See test_npu_device.py."""

import copy

import pytest
import torch
from torch.testing import assert_close
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

pytestmark = pytest.mark.filterwarnings("ignore::npucc.runtime.errors.FallbackWarning")

TOKENS = torch.tensor([[1, 5, 9, 2], [0, 7, 3, 8]])


@pytest.fixture
def model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 16}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = LlamaConfig(**sizes, **heads, eos_token_id=None, tie_word_embeddings=True)
    return LlamaForCausalLM(config)


def test_generate(model):
    def generate(device):
        tokens = TOKENS.to(device)
        options = {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
        run = model.to(device).generate(
            tokens, attention_mask=tokens > 0, max_new_tokens=2, **options
        )
        assert run.sequences.device.type == device
        return run.sequences.cpu(), [step.cpu() for step in run.logits]

    assert_close(generate("npu"), generate("cpu"))


def test_trainer(model, tmp_path):
    def train(device):
        arguments = TrainingArguments(
            tmp_path / device,
            per_device_train_batch_size=2,
            max_steps=2,
            learning_rate=0.01,
            use_cpu=device == "cpu",
        )
        rows = [{"input_ids": row, "labels": row} for row in TOKENS]
        trainer = Trainer(copy.deepcopy(model), arguments, train_dataset=rows)
        loss = trainer.train().training_loss
        assert trainer.model.device.type == device
        return loss, trainer.model.cpu().state_dict()

    assert_close(train("npu"), train("cpu"), rtol=1e-4, atol=1e-4)
