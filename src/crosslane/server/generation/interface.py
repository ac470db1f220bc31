"""What a generator takes and gives, apart from where it runs. A helper process can hold a copy."""

from contextlib import suppress

from crosslane.checkpoints.dialect import Dialect
from crosslane.engine.generation.chat import Prompter
from crosslane.engine.generation.spelling import Speller
from crosslane.errors import CrosslaneError


class GeneratorInterface:
    def __init__(
        self,
        name: str,
        precision: str,
        dialect: Dialect,
        vocabulary: int,
        max_length: int,
        digest: str = "",  # only a server that keeps batches needs one
    ) -> None:
        self.name, self.precision, self.digest = name, precision, digest
        self.tokenizer, self.vocabulary, self.max_length = dialect.tokenizer, vocabulary, max_length
        self.prompter, self.speller = Prompter(dialect, vocabulary, max_length), Speller(dialect)

    def warm(self) -> None:
        """Compile the chat template now, and not while a query waits."""
        with suppress(CrosslaneError):  # a model may have none, or one that is broken
            self.prompter.ids([{"role": "user", "content": "Hi"}])

    def label(self, token_id: int) -> str:
        """A token that is not whole characters is written as OpenAI writes it."""
        spelled = self.speller.bytes_of(token_id)
        try:
            return spelled.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)
