"""Name tokens, and say which kinds of them carry the outliers."""

import string
import unicodedata
from collections import Counter
from typing import Any

from ..options import Json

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

    def kind(self, token: int | None) -> str:
        if token is None or token in self.special:
            return "first_token" if token is None else "special"
        text = self.text(token)
        is_delimiter = all(c.isspace() or c in string.punctuation or unicodedata.category(c)[0] == "P" for c in text)
        return "delimiter" if is_delimiter else "other"

    def describe(self, outliers: Counter[Any]) -> Json:
        """Return which kinds of token carry the outliers, given their counts by token. None is the first position.

        The four shares add up to 1, or are all 0 if there is no outlier.
        """
        total = outliers.total()
        shares = {token: count / total for token, count in outliers.most_common() if count}
        by_kind = dict.fromkeys(("first_token_share", "delimiter_share", "special_share", "other_share"), 0.0)
        for token, share in shares.items():
            by_kind[f"{self.kind(token)}_share"] += share
        top = [token for token in shares if token is not None][:TOP]
        described = [{"id": token, "text": self.text(token), "share": shares[token]} for token in top]
        return {"count": total, **by_kind, "top": described}
