"""Laya's token layout for a yes-or-no question, and the truncation of fields to `max_tokens`."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from fraud_core.errors import InputError
from fraud_core.models.system_one.messages import SerializedRows

_OPTIONS = (" false: no, the statement does not hold", " true: yes, the statement holds")
_MIN_ROW_TOKENS = 16


class PromptBuilder:
    """Builds [CLS] question [SEP] [MASK] false [MASK] true [SEP] prompt [SEP] within `max_tokens`.

    `question_budget` is a Laya checkpoint's `head_max_len`. Other encoders were not trained on
    questions, so they get [CLS] prompt [SEP] and no markers.
    """

    def __init__(
        self, tokenizer: Any, question: str, max_tokens: int, question_budget: int | None
    ) -> None:
        self._tokenizer = tokenizer
        self.max_tokens = max_tokens
        self.pad_id: int = tokenizer.pad_token_id
        self._end_id: int = tokenizer.sep_token_id
        self.prefix: list[int] = [tokenizer.cls_token_id]
        self.markers: list[int] = []
        if question_budget is not None:
            question_ids, *options = self._to_token_ids([f"noul question: {question}", *_OPTIONS])
            option_token_count = sum(1 + len(option) for option in options)
            question_ids = question_ids[: max(8, question_budget - option_token_count)]
            self.prefix += [*question_ids, self._end_id]
            for option in options:
                self.markers.append(len(self.prefix))
                self.prefix += [tokenizer.mask_token_id, *option]
            self.prefix.append(self._end_id)
        self.token_budget = max_tokens - len(self.prefix) - 1
        if self.token_budget < _MIN_ROW_TOKENS:
            raise InputError(
                f"System One's question takes {len(self.prefix)} of its {max_tokens} tokens: "
                "shorten `question` or raise `max_tokens`"
            )

    def tokenize_prompts(self, prompts: Sequence[str]) -> list[list[int]]:
        """Return each prompt's full token sequence, truncating the end of a prompt if needed."""
        return [
            [*self.prefix, *token_ids[: self.token_budget], self._end_id]
            for token_ids in self._to_token_ids(prompts)
        ]

    def build_prompts(
        self, evidence: SerializedRows, whole_fields: bool
    ) -> tuple[list[str], Counter[str]]:
        """Return each row's truncated prompt, and the number of truncated rows per field."""
        rows = [[self._remove_mask_tokens(text) for text in fields] for fields in evidence.rows]
        prompts = ["".join(fields) for fields in rows]
        truncation_counts: Counter[str] = Counter()
        for row, token_ids in enumerate(self._to_token_ids(prompts)):
            if len(token_ids) <= self.token_budget:
                continue
            spans = self._run_tokenizer(rows[row], return_offsets_mapping=True)["offset_mapping"]
            token_counts = [len(field) for field in spans]
            allocations = allocate_token_budget(
                token_counts, evidence.free_text, self.token_budget, whole_fields
            )
            truncated_fields = []
            for name, text, span, allocation in zip(
                evidence.names, rows[row], spans, allocations, strict=True
            ):
                if allocation < len(span):
                    truncation_counts[name] += 1
                    text = text[: span[allocation][0]].rstrip()
                truncated_fields.append(text)
            prompts[row] = "".join(truncated_fields)
        return prompts, truncation_counts

    def _to_token_ids(self, texts: Sequence[str]) -> list[list[int]]:
        if not texts:
            return []
        return self._run_tokenizer([self._remove_mask_tokens(text) for text in texts])["input_ids"]

    def _run_tokenizer(self, texts: list[str], **extra: bool) -> Any:
        return self._tokenizer(texts, add_special_tokens=False, verbose=False, **extra)

    def _remove_mask_tokens(self, text: str) -> str:
        return text.replace(self._tokenizer.mask_token, " ")


def allocate_token_budget(
    token_counts: Sequence[int], free_text: Sequence[bool], token_budget: int, whole_fields: bool
) -> list[int]:
    """Return the number of tokens allocated to each field.

    Non-text fields are allocated in order, with up to half of `token_budget` reserved for free
    text. The remainder is divided equally among the texts, and a short text's surplus goes to the
    longer ones.
    """
    text_indices = [index for index, is_text in enumerate(free_text) if is_text]
    text_indices.sort(key=lambda index: token_counts[index])
    allocations = [0] * len(token_counts)
    remaining = token_budget - min(
        token_budget // 2, sum(token_counts[index] for index in text_indices)
    )
    for index, token_count in enumerate(token_counts):
        # A truncated number would read as a different value.
        if not free_text[index] and (token_count <= remaining or not whole_fields):
            allocations[index] = min(token_count, remaining)
            remaining -= allocations[index]
    remaining = token_budget - sum(allocations)
    for allocated_count, index in enumerate(text_indices):
        allocations[index] = min(
            token_counts[index], remaining // (len(text_indices) - allocated_count)
        )
        remaining -= allocations[index]
    return allocations
