"""An instruction and a language of your own. Run this file, or score with its registry:

PYTHONPATH=examples/ifeval engine run ifeval --registry own_rules:german --dataset ... --model ...
"""

from checkers.ifeval import BaseLanguageProcessor, InputExample, InstructionRegistry, grade


class German(BaseLanguageProcessor):
    code = "de"
    punkt_model = "german"
    answers = ("Meine Antwort ist ja.", "Meine Antwort ist nein.")


german = InstructionRegistry(German())


@german.register("punctuation:few_exclamations")
def few_exclamations(text: str, most: int) -> bool | str:
    found = text.count("!")
    return found <= most or f"wanted at most {most} exclamation marks, found {found}"


if __name__ == "__main__":
    example = InputExample(
        ["change_case:english_lowercase", "punctuation:few_exclamations"],
        "Grüße einen Freund, nur in Kleinbuchstaben und mit höchstens einem Ausrufezeichen.",
        [{}, {"most": 1}],
    )
    print(grade(example, "guten morgen! ich wünsche dir einen schönen tag!", german))
