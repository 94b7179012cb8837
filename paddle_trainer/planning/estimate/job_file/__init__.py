"""Answers for the YAML that `paddleformers-cli train` is given.

| File | Job |
|---|---|
| keys.py | Every key of the command, by what it does to memory |
| written.py | Checks the keys and the values as they were written, and brings them into one form |
| meaning.py | Makes the `Job` that the command would run. Up to here, nothing needs Paddle. |
| changes.py | Answers under the file's own budget, and finds the lines to change if the job does not fit |
"""
