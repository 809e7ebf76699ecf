"""A checkpoint in Laya's exact form with random weights: no download, and it trains in seconds."""

import json
from pathlib import Path

# Merges for these words keep the questions and the commonest evidence short.
_WORDS = (
    "noul question: Is this card transaction fraudulent, meaning it was not made by the legitimate "
    "cardholder? fraud? false: no, the statement does not hold true: yes, the statement holds "
    "tree rank amount account country device hour count mean message: prize lunch "
    + " ".join(f"{number:02} {number}" for number in range(100))
)


def write_tiny_checkpoint(directory: Path, width: int = 32, **encoder_settings) -> Path:
    """Write a deterministic checkpoint to `directory`, and return `directory`."""
    import torch
    from safetensors.torch import save_file
    from tokenizers import ByteLevelBPETokenizer, Tokenizer
    from transformers import AutoModel, ModernBertConfig, PreTrainedTokenizerFast

    from fraud_core.models.system_one.network import DecisionNetwork

    special_tokens = {
        f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")
    }
    byte_pairs = ByteLevelBPETokenizer()
    byte_pairs.train_from_iterator(
        [_WORDS], min_frequency=1, special_tokens=list(special_tokens.values()), show_progress=False
    )
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(byte_pairs.to_str()), **special_tokens
    )
    tokenizer.save_pretrained(directory / "tokenizer")

    config = ModernBertConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=width * 3 // 2,
        num_attention_heads=max(1, width // 64),
        pad_token_id=tokenizer.pad_token_id,
        cls_token_id=tokenizer.cls_token_id,
        bos_token_id=tokenizer.cls_token_id,
        sep_token_id=tokenizer.sep_token_id,
        eos_token_id=tokenizer.sep_token_id,
        **{"num_hidden_layers": 2} | encoder_settings,
    )
    config.save_pretrained(directory / "encoder")
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        network = DecisionNetwork(AutoModel.from_config(config), head_layer_count=2)
        for weight in network.parameters():
            weight += 0.1 * torch.randn_like(weight)  # Makes norms and biases non-trivial.
    save_file(network.state_dict(), directory / "model.safetensors")

    laya_config = {
        "encoder": "tiny",
        "head_layers": 2,
        "act_costs": {"escalate": 0.5},
        "max_len": 256,
        "head_max_len": 192,
        "temperature": [1.0, 1.0, 2.0],
    }
    (directory / "rl_agent_config.json").write_text(json.dumps(laya_config), encoding="utf-8")
    return directory
