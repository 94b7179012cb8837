"""Training loops as people write them without a Trainer. Each trains for `STEPS` steps and returns its models."""

import copy
import time
import zlib  # noqa: F401  Paddle 2.6 crashes unless zlib is loaded before it.

import numpy as np
import paddle
from paddle import nn
from paddle.nn.functional import cross_entropy

ROWS, WIDTH, BATCHES, EPOCHS = 8, 64, 3, 2
STEPS = BATCHES * EPOCHS


class Images(paddle.io.Dataset):
    def __init__(self, count=ROWS * BATCHES, as_dict=False, delay=0):
        self.images = np.random.default_rng(0).standard_normal((count, 3, 8, 8), dtype=np.float32)
        self.as_dict, self.delay = as_dict, delay

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        time.sleep(self.delay)
        image, label = self.images[index], np.array([index % 3])
        return {"id": np.array([index]), "image": image, "label": label} if self.as_dict else (image, label)


class Net(nn.Layer):
    def __init__(self, width=WIDTH, dropout=0.1):
        super().__init__()
        self.stem = nn.Linear(3 * 8 * 8, width)
        self.blocks = nn.LayerList(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(3))
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(width, 3)

    def forward(self, image):
        hidden = self.stem(image.flatten(1))
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(self.dropout(hidden))


def loader(rows=ROWS, workers=0, **options):
    return paddle.io.DataLoader(Images(**options), batch_size=rows, num_workers=workers)


def epochs(batches):
    for _ in range(EPOCHS):
        yield from batches


def adam(model):
    return paddle.optimizer.Adam(parameters=model.parameters())


def update(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()


def plain(model=None, **options):
    model = model or Net()
    optimizer, criterion = adam(model), nn.CrossEntropyLoss()
    for image, label in epochs(loader(**options)):
        update(optimizer, criterion(model(image), label))
    return [model]


def with_workers():
    return plain(workers=2)


def dict_batches():
    model = Net()
    optimizer = paddle.optimizer.Momentum(parameters=[{"params": model.parameters()}])
    for batch in epochs(loader(as_dict=True)):
        update(optimizer, cross_entropy(model(image=batch["image"]), batch["label"]))
    return [model]


def no_loader():
    model = Net()
    optimizer = adam(model)
    for _ in range(STEPS):
        update(optimizer, model(paddle.randn([ROWS, 3, 8, 8])).square().mean())
    return [model]


def accumulation():
    model = Net()
    optimizer = adam(model)
    for index, (image, label) in enumerate(epochs(loader(ROWS // 2)), 1):
        cross_entropy(model(image), label).backward()
        if index % 2 == 0:
            optimizer.step()
            optimizer.clear_grad()
    return [model]


def minimize():
    model = Net()
    optimizer = adam(model)
    for image, label in epochs(loader()):
        loss = cross_entropy(model(image), label)
        loss.backward()
        optimizer.minimize(loss)
        model.clear_gradients()
    return [model]


def scaled(use_minimize=False):
    """The third step overflows, so on a device the scaler skips it."""
    model = Net()
    optimizer, scaler = adam(model), paddle.amp.GradScaler(init_loss_scaling=8)
    for index, (image, label) in enumerate(epochs(loader())):
        with paddle.amp.auto_cast():
            loss = cross_entropy(model(image), label)
        loss = scaler.scale(loss * (np.inf if index == 2 and scaler.is_enable() else 1))
        loss.backward()
        if use_minimize:
            scaler.minimize(optimizer, loss)
        else:
            scaler.step(optimizer)
            scaler.update()
        optimizer.clear_grad()
    return [model]


def scaled_minimize():
    return scaled(use_minimize=True)


def fit():
    model = paddle.Model(net := Net())
    model.prepare(adam(net), nn.CrossEntropyLoss(), paddle.metric.Accuracy())
    model.fit(Images(), Images(), batch_size=ROWS, epochs=EPOCHS, shuffle=False, verbose=0)
    return [net]


class Generator(nn.Layer):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 512), nn.Tanh(), nn.Linear(512, 3 * 8 * 8))

    def forward(self, noise):
        return self.layers(noise).reshape([-1, 3, 8, 8])


def adversarial():
    generator, critic = Generator(), Net()
    for_generator, for_critic = adam(generator), adam(critic)
    for image, _ in epochs(loader()):
        with paddle.no_grad():
            fake = generator(paddle.randn([ROWS, 4]))
        (-critic(image).mean()).backward()
        update(for_critic, critic(fake).mean())
        update(for_generator, -critic(generator(paddle.randn([ROWS, 4]))).mean())
    return [generator, critic]


def distillation():
    teacher, student = Net(128), Net()
    teacher.eval()
    optimizer = adam(student)
    for image, _ in epochs(loader()):
        with paddle.no_grad():
            target = teacher(image)
        update(optimizer, (student(image) - target).square().mean())
    return [student]


def compiled_model(full_graph=False):
    return plain(paddle.jit.to_static(Net(), full_graph=full_graph))


def compiled_whole():
    return compiled_model(full_graph=True)


def compiled_function():
    model = Net()
    optimizer = adam(model)
    loss_of = paddle.jit.to_static(lambda image, label: cross_entropy(model(image), label))
    for image, label in epochs(loader()):
        update(optimizer, loss_of(image, label))
    return [model]


def in_evaluation_mode():
    model = Net()
    model.eval()
    return plain(model)


def by_hand():
    model = Net()
    for image, label in epochs(loader()):
        cross_entropy(model(image), label).backward()
        for parameter in model.parameters():
            parameter.set_value(parameter - 0.1 * parameter.grad)
        model.clear_gradients()
    return [model]


def own_optimizer():
    class Sign(paddle.optimizer.Optimizer):
        def step(self):
            for parameter in self._parameter_list:
                parameter.set_value(parameter - 0.01 * parameter.grad.sign())

    model = Net()
    optimizer = Sign(0.1, model.parameters())
    for image, label in epochs(loader()):
        update(optimizer, cross_entropy(model(image), label))
    return [model]


def closure():
    model = Net(dropout=0)
    optimizer = paddle.optimizer.LBFGS(0.1, max_iter=2, parameters=model.parameters())

    def evaluate():
        optimizer.clear_grad()
        loss = cross_entropy(model(image), label)
        loss.backward()
        return loss

    for image, label in epochs(loader()):  # noqa: B007
        optimizer.step(evaluate)
    return [model]


def idle_optimizer():
    """A second model waits for a turn that never comes."""
    spare = Generator()
    optimizer = adam(spare)  # noqa: F841
    return plain()


def evaluate(model, rows=ROWS, *, sets_mode=True, has_gradients=False, delay=0):
    model.eval() if sets_mode else None
    with paddle.set_grad_enabled(has_gradients):
        for image, _ in loader(rows, count=2 * rows, delay=delay):
            model(image).argmax(-1).numpy()
    model.train()


def with_evaluation(**options):
    """Before the first epoch too."""
    model = Net()
    optimizer, batches = adam(model), loader()
    for epoch in range(EPOCHS + 1):
        for image, label in batches if epoch else ():
            update(optimizer, cross_entropy(model(image), label))
        if epoch or not options.get("has_gradients"):
            evaluate(model, **options)
    return [model]


def evaluation_in_training_mode():
    return with_evaluation(sets_mode=False)


def evaluation_with_gradients():
    return with_evaluation(has_gradients=True)


def awkward_model():
    """It reads its own variables, catches an error, runs a generator, and is copied in the middle of its forward."""

    class Awkward(Net):
        def forward(self, image, scale=2):
            settings = locals()
            for name in settings:
                assert name in ("self", "image", "scale", "__class__", "Awkward")
            try:
                self.head(image)
            except ValueError:
                twin = copy.deepcopy(self.head)
            parts = (super(Awkward, self).forward(image) * share for share in (0.25, 0.75))
            return sum(parts) + 0 * twin.bias

    return plain(Awkward())


def recomputed():
    class Recomputed(Net):
        def forward(self, image):
            hidden = self.stem(image.flatten(1))
            for block in self.blocks:
                hidden = paddle.distributed.fleet.utils.recompute(block, hidden)
            return self.head(hidden)

    return plain(Recomputed())


def folds():
    """A new model and optimizer for each."""
    trained = []
    for _ in range(EPOCHS):
        trained.append(model := Net())
        optimizer = adam(model)
        for image, label in loader():
            update(optimizer, cross_entropy(model(image), label))
    return trained


def two_loaders():
    model = Net()
    optimizer = adam(model)
    for _ in range(EPOCHS):
        for (image, label), (other, _) in zip(*(loader(ROWS // 2, count=12) for _ in range(2)), strict=True):
            update(optimizer, cross_entropy(model(image), label) + model(other).square().mean())
    return [model]


def gradient_penalty(width=WIDTH):
    model = nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, 1))
    optimizer = adam(model)
    for image, _ in epochs(loader()):
        image.stop_gradient = False
        [slope] = paddle.grad(model(image).sum(), image, create_graph=True)
        update(optimizer, slope.square().mean() + model(image).mean())
    return [model]


def looking_ahead():
    model = Net()
    optimizer = paddle.incubate.LookAhead(adam(model), k=2)
    for image, label in epochs(loader()):
        update(optimizer, cross_entropy(model(image), label))
    return [model]


def unusual_layers():
    """Sparse gradients, hooks, a recurrent layer, and outputs that are changed in place."""

    class Unusual(nn.Layer):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(3, 192, sparse=True)
            self.recurrent = nn.LSTM(192, 8)
            self.head = nn.utils.weight_norm(nn.Linear(8, 3))

        def forward(self, image, label):
            hidden = self.table(label)
            hidden.add_(image.reshape([-1, 1, 192]))
            logits = self.head(self.recurrent(hidden)[0][:, 0])
            logits[:, 0] = 0
            return nn.functional.relu_(logits)

    model = Unusual()
    optimizer = paddle.optimizer.SGD(0.1, model.parameters())
    for image, label in epochs(loader()):
        update(optimizer, cross_entropy(model(image, label), label))
    return [model]


def streamed():
    class Stream(paddle.io.IterableDataset):
        def __iter__(self):
            yield from ((image, "a name") for image in Images().images)

    model = Net()
    optimizer, batches = adam(model), paddle.io.DataLoader(Stream(), batch_size=ROWS)
    for _ in range(EPOCHS):
        for image, _ in batches():
            update(optimizer, model(image).square().mean())
    return [model]


def prefetched():
    """The next batch is loaded before this one is used."""
    model = Net()
    optimizer, batches = adam(model), epochs(loader())
    coming = next(batches)
    while coming:
        (image, label), coming = coming, next(batches, None)
        update(optimizer, cross_entropy(model(image), label))
    return [model]


def with_moving_average():
    model = Net()
    average, optimizer = copy.deepcopy(model), adam(model)
    for image, label in epochs(loader()):
        update(optimizer, cross_entropy(model(image), label))
        with paddle.no_grad():
            for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
                slow.set_value(0.9 * slow + 0.1 * fast)
    evaluate(average)
    return [model]


def direct_forward():
    model = Net()
    optimizer = adam(model)
    for image, label in epochs(loader()):
        update(optimizer, cross_entropy(model.forward(image), label))
    return [model]
