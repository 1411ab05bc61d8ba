"""Which kinds of token carry the outliers."""

import string
import unicodedata
from collections import Counter
from typing import Any

TOP = 5


class Vocabulary:
    """Names tokens, and sorts them into kinds. Without a tokenizer, a token's text is its id."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.special = set() if tokenizer is None else set(tokenizer.all_special_ids)
        self.anchor = [] if tokenizer is None else tokenizer("a", add_special_tokens=False)["input_ids"][-1:]

    def text(self, token: int) -> str:
        """Return a token's text.

        It is decoded after another token, because SentencePiece drops a space at the start.
        """
        if self.tokenizer is None:
            return str(token)
        decode = self.tokenizer.decode
        return decode([*self.anchor, token], clean_up_tokenization_spaces=False).removeprefix(decode(self.anchor))

    def kind(self, token: int) -> str:
        if token in self.special:
            return "special"
        text = self.text(token)
        is_delimiter = all(c.isspace() or c in string.punctuation or unicodedata.category(c)[0] == "P" for c in text)
        return "delimiter" if is_delimiter else "other"

    def describe(self, on_first: int, on_token: Counter[int]) -> dict[str, Any]:
        """Return which kinds of token carry the outliers.

        The four shares add up to 1, or are all 0 if there is no outlier.
        """
        total = on_first + on_token.total()
        counts = {"first_token": on_first, "delimiter": 0, "special": 0, "other": 0}
        for token, count in on_token.items():
            counts[self.kind(token)] += count
        top = [{"id": t, "text": self.text(t), "share": count / total} for t, count in on_token.most_common(TOP)]
        return {"count": total, **{f"{kind}_share": c / max(total, 1) for kind, c in counts.items()}, "top": top}
