"""Starts PaddleX's engine, as the `main.py` of its repository does. Its wheel has no such script."""

from paddlex.engine import Engine

if __name__ == "__main__":
    Engine().run()
