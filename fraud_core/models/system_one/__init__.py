"""System One: a language encoder that adds a correction to XGBoost's log-odds.

`model` implements the model contract and uses torch only through `backend`. That module and its
imports require only torch, transformers and peft.
"""
