"""What the whole-run tests share. They know the program only by its command line and its files.

launch        runs the program under mpirun and reads what a run leaves behind
requirements  skips a test on a user's machine, and fails it in CI, when a tool or model is missing
hub           a stand-in for the Hugging Face Hub
upload_hub    one that takes uploads
trackers      a real MLflow server, a reader of W&B's offline runs, and a stand-in for its service
models        tiny random models of every family, made by transformers
examples      tokenised records of uneven length
adapters      starting adapters, made by PEFT
reference     the oracle: transformers, PEFT and torch's AdamW
preferences   pairs and labelled records, and the oracle for them: TRL's own trainers
classifiers   models and adapters with a score head, as transformers and PEFT load them
generation    runs `upcast generate`, and transformers' `generate` as its oracle
compare       the checks of a run against the oracle, and their tolerances
scenarios     a run that is stopped, resumed on other ranks and merged, with all of those checks
"""
