"""What the whole-run tests share. Nothing here knows how Upcast works inside: only its command line and files.

launch        runs the program under mpirun and reads what a run leaves behind
requirements  skips a test on a user's machine, and fails it in CI, when a tool or model is missing
models        tiny random models of every family, made by transformers
examples      tokenised records of uneven length
adapters      starting adapters, made by PEFT
reference     the oracle: transformers, PEFT and torch's AdamW
compare       the checks of a run against the oracle, and their tolerances
"""
