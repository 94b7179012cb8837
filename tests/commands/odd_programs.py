"""Programs that are unusual but legal. Each follows `PRELUDE`, and says what its trace must show."""

from dataclasses import dataclass

from tests.support.programs import quickly

PRELUDE = """\
import zlib
import gc, os, signal, sys, threading, time
{before_paddle}
{import_paddle}
paddle.seed(0)
net = paddle.nn.Sequential(paddle.nn.Linear(16, 32), paddle.nn.Tanh(), paddle.nn.Linear(32, 1))
adam = paddle.optimizer.Adam(0.01, parameters=net.parameters())

def step(model=net, optimizer=adam):
    loss = model(paddle.randn([4, 16])).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return float(loss)

def train(steps=3, **given):
    print([round(step(**given), 6) for _ in range(steps)], flush=True)

def run_out_of_memory():
    paddle.zeros([1 << 23, 1 << 23])
"""


@dataclass(frozen=True)
class Program:
    body: str
    ending: str = "finished"  # the status, then the error, the exit status and the signal that there are
    before_paddle: str = ""
    command: str = "{python} job.py"  # for a shell

    @property
    def source(self):
        return PRELUDE.format(before_paddle=self.before_paddle, import_paddle=quickly("import paddle")) + self.body


THREADS = {
    "joins every thread": Program("""
train()
for thread in threading.enumerate():
    if thread is not threading.current_thread():
        thread.join()
print(threading.active_count())
"""),
    "waits until it is the only thread": Program("""
train()
time.sleep(0.7)
while threading.active_count() > 1:
    time.sleep(0.01)
"""),
    "trains on after the main thread has ended": Program("""
train()
def later():
    threading.main_thread().join()
    train()
threading.Thread(target=later).start()
"""),
    "profiles every thread": Program("""
seen = set()
threading.setprofile(lambda *_: seen.add(threading.get_ident()))
train()
time.sleep(0.7)
print(len(seen))
"""),
}

CHILDREN = {
    "waits for every child": Program("""
train()
if not os.fork():
    os._exit(5)
try:
    while True:
        print(os.waitstatus_to_exitcode(os.wait()[1]))
except ChildProcessError:
    print("none left")
"""),
    "is process 1, and waits for every child": Program(
        """
train()
print(os.getpid())
try:
    os.wait()
except ChildProcessError:
    print("none")
""",
        ending="finished",
        command="unshare --map-root-user --pid --fork --mount-proc {python} job.py",
    ),
    "inherits an ignored SIGCHLD": Program("train()", command="env --ignore-signal=CHLD {python} job.py"),
    "inherits a blocked SIGCHLD": Program(
        "train()",
        before_paddle="print(signal.sigpending())",
        command="env --block-signal=CHLD {python} job.py",
    ),
    "forks a child that trains on and fails": Program("""
train()
if not (child := os.fork()):
    train()
    sys.exit(4)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
train()
"""),
    "uses the model in a pool": Program("""
import multiprocessing
paddle.disable_signal_handler()  # or it prints a message for each worker that the pool is quick enough to terminate
def predict(rows):
    with paddle.no_grad():
        return round(float(net(paddle.ones([rows, 16])).sum()), 5)
for _ in range(15):  # each pool terminates its workers at another moment of their exit
    with multiprocessing.Pool(3) as pool:
        print(pool.map(predict, range(1, 9)))
"""),
    "uses the model in an executor": Program("""
from concurrent.futures import ProcessPoolExecutor
def predict(rows):
    with paddle.no_grad():
        return round(float(net(paddle.ones([rows, 16])).sum()), 5)
with ProcessPoolExecutor(2) as pool:
    print(list(pool.map(predict, range(1, 9))))
"""),
}

SIGNALS = {
    "takes blocked signals with sigwait": Program(
        """
train()
for number in wanted:
    os.kill(os.getpid(), number)
    time.sleep(0.2)
    print(signal.sigwait({number}))
train()
""",
        before_paddle="wanted = [signal.SIGUSR1, signal.SIGTERM]\nsignal.pthread_sigmask(signal.SIG_BLOCK, wanted)",
    ),
    "blocks signals only after training has begun": Program("""
train()
wanted = [signal.SIGUSR1, signal.SIGURG, signal.SIGHUP]
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
for number in wanted:
    os.kill(os.getpid(), number)
    time.sleep(0.2)
    print(signal.sigtimedwait({number}, 5).si_signo)
"""),
    "times its steps out": Program("""
import random
def time_out(_, frame):
    global is_raised
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    if package in ("__main__", "paddle_trainer") and frame.f_code is not time_out.__code__:
        is_raised = True
        raise TimeoutError
    # Paddle itself loses an error now and then, so try again. A fixed delay can hit Paddle's code in every step.
    signal.setitimer(signal.ITIMER_REAL, random.uniform(0.0001, 0.0005))
signal.signal(signal.SIGALRM, time_out)
caught = 0
for _ in range(200):
    is_raised = False
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(0.0001, 0.003))
        while not is_raised:
            step()
    except TimeoutError:
        caught += 1
print(caught)
"""),
    "saves from a handler": Program("""
saving = []
def save(*_):
    if not saving:
        saving.append(1)
        paddle.save({"ones": paddle.ones([2]).numpy()}, "state")
        saving.clear()
signal.signal(signal.SIGALRM, save)
signal.setitimer(signal.ITIMER_REAL, 0.001, 0.003)
train(300)
signal.setitimer(signal.ITIMER_REAL, 0)
"""),
    "looks at its handlers": Program(
        """
train()
print({int(number): signal.getsignal(number) is mine or signal.getsignal(number) for number in signal.valid_signals()})
print(signal.signal(signal.SIGUSR2, signal.SIG_IGN) is mine, signal.signal(signal.SIGUSR2, mine))
""",
        before_paddle="def mine(*_): pass\nsignal.signal(signal.SIGUSR2, mine)",
    ),
    "resets every handler": Program("""
train()
for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
    signal.signal(number, signal.SIG_DFL)
train()
"""),
    "dumps its own stack on a signal": Program("""
import faulthandler
first, second = open("first", "w"), open("second", "w")
faulthandler.register(signal.SIGUSR1, first, all_threads=False)
train()
faulthandler.register(signal.SIGUSR2, second, all_threads=False)
time.sleep(0.7)
for number in (signal.SIGUSR1, signal.SIGUSR2):
    signal.raise_signal(number)
for name in ("first", "second"):
    print("job.py" in open(name).read())
    os.remove(name)
"""),
    "handles a signal in asyncio": Program("""
import asyncio
async def main():
    heard = []
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, heard.append, "hangup")
    train()
    os.kill(os.getpid(), signal.SIGHUP)
    await asyncio.sleep(0.3)
    print(heard)
asyncio.run(main())
"""),
    "ignores a hangup, as under nohup": Program(
        """
import subprocess
train()
os.kill(os.getpid(), signal.SIGHUP)
print(subprocess.run(["sh", "-c", "kill -HUP $$; echo alive"], capture_output=True).stdout)
""",
        command="nohup {python} job.py",
    ),
}

DESCRIPTORS = {
    "closes descriptors and opens four files": Program("""
train()
os.closerange(3, 64)
files = [open(f"file{index}", "w") for index in range(4)]
train()
time.sleep(0.7)
for file in files:
    print("mine", file=file, flush=True)
"""),
    "closes every descriptor and opens a thousand files": Program("""
import resource
train()
os.closerange(3, 4096)
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
files = [open(f"file{index}", "w") for index in range(1000)]
train()
time.sleep(0.7)
for file in files:
    print("mine", file=file, flush=True)
"""),
    "counts on the number of a new descriptor": Program("""
first = os.open("job.py", os.O_RDONLY)
os.close(first)
train()
time.sleep(0.7)
print(os.open("job.py", os.O_RDONLY) == first)
"""),
    "closes standard error and reuses it": Program("""
train()
os.close(2)
file = open("results", "w")
file.write("mine")
file.flush()
"""),
    "sends standard error and its log to standard output": Program("""
import logging
logging.basicConfig(stream=sys.stdout, level=logging.INFO)
sys.stderr = sys.stdout
kept = []
for _ in range(60):
    step()
    kept.append(paddle.ones([512, 512]))
"""),
    "has no standard error": Program("train()", command="{python} job.py 2>&-"),
    "removes the folder that it started in": Program("""
train()
os.mkdir("gone")
os.chdir("gone")
os.rmdir("../gone")
train()
"""),
}

OBJECTS = {
    "has a layer that calls itself": Program("""
class Deep(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = paddle.nn.Linear(16, 16)
    def forward(self, rows, depth=250):
        return self(self.linear(rows).tanh(), depth - 1) if depth else rows
deep = Deep()
train(model=deep, optimizer=paddle.optimizer.SGD(0.01, parameters=deep.parameters()))
print(sys.getrecursionlimit())
"""),
    "recurses to the limit, and catches the error": Program("""
class Endless(paddle.nn.Linear):
    def forward(self, rows):
        try:
            return self(rows)
        except RecursionError:
            return super().forward(rows)
endless = Endless(16, 1)
train(model=endless, optimizer=paddle.optimizer.SGD(0.01, parameters=endless.parameters()))
"""),
    "pickles the methods that are wrapped": Program("""
import copy, dill, cloudpickle, pickle
train()
sgd = paddle.optimizer.SGD(0.01, parameters=net.parameters())
things = [sgd.step, type(adam).step, paddle.nn.ReLU().__call__, paddle.save, paddle.load, sys.exit, os._exit]
def attempt(dumps, thing):
    try:
        return b"paddle_trainer" in dumps(thing)
    except Exception as error:
        return type(error).__name__
for dumps in (pickle.dumps, dill.dumps, cloudpickle.dumps):
    print([attempt(dumps, thing) for thing in things])
print([callable(copy.deepcopy(thing)) for thing in things])
"""),
    "inspects the methods that are wrapped": Program("""
import inspect
train()
for thing in (adam.step, net.__call__, paddle.nn.Layer.__call__, paddle.save, paddle.io.DataLoader.__iter__):
    print(thing.__name__, inspect.signature(thing), inspect.isroutine(thing), len(inspect.getsource(thing)))
"""),
    "wraps every layer's call itself": Program("""
calls, earlier = [], paddle.nn.Layer.__call__
def counted(self, *args, **kwargs):
    calls.append(type(self).__name__)
    return earlier(self, *args, **kwargs)
paddle.nn.Layer.__call__ = counted
train()
print(calls)
"""),
    "leaves an object to be freed with Paddle's groups": Program("""
class Last:
    def __del__(self, write=os.write):
        write(1, b"freed")
paddle.distributed.communication.group.Group.last = Last()
gc.unfreeze()
train()
"""),
    "has turned the collector off": Program("""
gc.disable()
class Noisy:
    def __del__(self):
        print("collected")
noisy = Noisy()
noisy.itself = noisy
del noisy
train()
print("trained")
gc.collect()
"""),
    "makes and frees a GiB, then reads its peak": Program(
        """
len(b"x" * (1 << 30))
train()
print(getrusage(RUSAGE_SELF).ru_maxrss > 1 << 20)
""",
        before_paddle="from resource import getrusage, RUSAGE_SELF",
    ),
}

WAYS_TO_START = {
    "is piped to /dev/stdin": Program("train()\nprint(sys.argv)", command="cat job.py | {python} /dev/stdin one"),
    "is piped to a dash": Program("train()\nprint(sys.argv)", command="cat job.py | {python} - one"),
    "comes from a process substitution": Program("train()", command="{python} <(cat job.py)"),
    "is a folder": Program(
        "train()\nprint(sys.argv)", command="mkdir app; mv job.py app/__main__.py; {python} app one"
    ),
    "is a zip file": Program(
        "train()",
        command="mv job.py __main__.py; {bare} -m zipfile -c /dev/stdout __main__.py >app.zip; {python} app.zip;"
        "status=$?; rm app.zip; exit $status",
    ),
    "is given with -c, after an option": Program(
        "train()\nprint(sys.argv, __debug__)", command='{python} -O -W ignore -c "$(cat job.py)" --help'
    ),
    "reads its standard input": Program("train()\nprint(input())", command="echo typed | {python} job.py"),
}

ENDINGS = {
    "exits after it has caught an OOM": Program(
        "train()\ntry:\n    run_out_of_memory()\nexcept MemoryError:\n    sys.exit(1)",
        "out_of_memory MemoryError 1",
    ),
    "raises SystemExit after it has caught an OOM": Program(
        "train()\ntry:\n    run_out_of_memory()\nexcept MemoryError:\n    raise SystemExit('too large')",
        "out_of_memory MemoryError 1",
    ),
    "exits at once after it has caught an OOM": Program(
        "train()\ntry:\n    run_out_of_memory()\nexcept MemoryError:\n    os._exit(9)",
        "out_of_memory MemoryError 9",
    ),
    "gets past an OOM": Program("train()\ntry:\n    run_out_of_memory()\nexcept MemoryError:\n    train()\nexit()"),
    "exits with a status of its own": Program(
        "train()\nleave(3)", "failed SystemExit 3", before_paddle="from sys import exit as leave"
    ),
    "exits with a status that wraps around to 0": Program("train()\nsys.exit(256)"),
    "changes its mind about exiting": Program("""
train()
try:
    sys.exit(2)
except SystemExit as error:
    error.code += 1
    print(error.code, error.args)
train()
"""),
    "exits at once": Program("train()\nprint('never flushed')\nos._exit(0)"),
    "exits at once from a thread": Program(
        "train()\nthreading.Timer(0.1, os._exit, [7]).start()\ntime.sleep(60)", "failed SystemExit 7"
    ),
    "is terminated": Program("train()\nos.kill(os.getpid(), signal.SIGTERM)\ntime.sleep(60)", "killed SIGTERM"),
    "loses its terminal": Program("train()\nos.kill(os.getpid(), signal.SIGHUP)\ntime.sleep(60)", "killed SIGHUP"),
    "cleans up, and then dies of the signal": Program(
        """
def clean_up(number, _):
    print("cleaned up", flush=True)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
signal.signal(signal.SIGUSR1, clean_up)
train()
signal.raise_signal(signal.SIGUSR1)
""",
        "killed SIGUSR1",
    ),
    "stops in good order when it is terminated": Program("""
signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
train()
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(60)
"""),
    "is interrupted": Program("train()\nsignal.raise_signal(signal.SIGINT)", "failed KeyboardInterrupt"),
    "is killed": Program("train()\nos.kill(os.getpid(), signal.SIGKILL)", "killed"),
}

PROGRAMS = THREADS | CHILDREN | SIGNALS | DESCRIPTORS | OBJECTS | WAYS_TO_START | ENDINGS
