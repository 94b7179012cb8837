"""Programs with no Trainer, as people write them. Each trains a few steps, and returns all that it has learnt."""

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional

STEPS, ROWS, WIDTH = 3, 1024, 64  # one activation takes 256 KiB


class Residual(nn.Layer):
    def __init__(self, width=WIDTH, norm=nn.BatchNorm1D):
        super().__init__()
        self.linear, self.norm, self.dropout = nn.Linear(width, width), norm(width), nn.Dropout(0.1)

    def forward(self, hidden):
        return hidden + self.dropout(functional.gelu(self.norm(self.linear(hidden))))


def deep(depth=12, width=WIDTH, norm=nn.BatchNorm1D):
    return nn.Sequential(*(Residual(width, norm) for _ in range(depth)))


def smooth(depth=12):
    """All of its operators have a second derivative."""
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(depth)))


def batches(rows=(ROWS,) * STEPS, width=WIDTH):
    generator = np.random.default_rng(0)
    for count in rows:
        yield paddle.to_tensor(generator.standard_normal((count, width), "float32"))


def learnt(*models):
    return [value.astype("float32").numpy() for model in models for value in model.state_dict().values()]


def update(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()


def train(model, inputs=None, optimizer=None):
    optimizer = optimizer or paddle.optimizer.AdamW(1e-3, parameters=model.parameters())
    for batch in inputs or batches():
        update(optimizer, model(batch).square().mean())
    return learnt(model)


def batch_norm_and_dropout():
    return train(deep())


def convolutions():
    def stage(channels):
        return nn.Sequential(nn.Conv2D(channels, 8, 3, padding=1), nn.BatchNorm2D(8), nn.ReLU())

    model = nn.Sequential(stage(4), *(stage(8) for _ in range(15)), nn.Conv2DTranspose(8, 1, 2, stride=2))
    return train(model, (batch.reshape([16, 4, 32, 32]) for batch in batches()))


def gan():
    """The generator's graph waits while the discriminator takes its step."""
    generator, discriminator = deep(8), deep(4)
    for_generator, for_discriminator = (
        paddle.optimizer.Adam(1e-3, parameters=model.parameters()) for model in (generator, discriminator)
    )
    for real in batches():
        fake = generator(paddle.randn(real.shape))
        update(for_discriminator, discriminator(fake.detach()).mean() - discriminator(real).mean())
        update(for_generator, -discriminator(fake).mean())
        for_discriminator.clear_grad()
    return learnt(generator, discriminator)


def gradient_penalty():
    critic = smooth(24)
    optimizer = paddle.optimizer.Adam(1e-3, parameters=critic.parameters())
    for real in batches():
        fake = paddle.randn(real.shape)
        score = critic(fake).mean() - critic(real).mean()
        between = (real + fake) / 2
        between.stop_gradient = False
        [slope] = paddle.grad(critic(between).sum(), between, create_graph=True)
        update(optimizer, score + (slope * slope).mean())
    return learnt(critic)


def teacher_and_student():
    teacher, student = deep(4), deep()
    teacher.eval()
    optimizer = paddle.optimizer.Momentum(1e-2, parameters=student.parameters())
    for batch in batches():
        with paddle.no_grad():
            target = teacher(batch)
        update(optimizer, functional.mse_loss(student(batch), target))
    return learnt(student)


def a_teacher_at_each_of_many_small_steps():
    teacher, cell = smooth(1), smooth(1)
    optimizer = paddle.optimizer.SGD(1e-2, parameters=cell.parameters())
    for batch in batches([64] * 2):
        hidden, loss = batch, 0
        for _ in range(150):
            with paddle.no_grad():
                target = teacher(hidden)
            hidden = cell(hidden)
            loss += (hidden - target).square().mean()
        update(optimizer, loss)
    return learnt(cell)


def two_losses_of_one_graph():
    stem, body = deep(2), deep()
    optimizer = paddle.optimizer.SGD(1e-2, parameters=stem.parameters() + body.parameters())
    for batch in batches():
        hidden = stem(batch)
        output = body(hidden)
        hidden.abs().mean().backward(retain_graph=True)
        update(optimizer, output.square().mean())
    return learnt(stem, body)


def mixed_precision():
    model = deep(24, norm=nn.LayerNorm)
    optimizer = paddle.optimizer.AdamW(1e-3, parameters=model.parameters())
    model, optimizer = paddle.amp.decorate(model, optimizer, level="O2")
    scaler = paddle.amp.GradScaler(init_loss_scaling=64)
    for batch in batches():
        with paddle.amp.auto_cast(level="O2"):
            loss = model(batch).astype("float32").square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad()
    return learnt(model)


def high_level_api():
    network = deep()
    model = paddle.Model(network)
    model.prepare(paddle.optimizer.Adam(1e-3, parameters=network.parameters()), nn.MSELoss())
    for batch in batches():
        model.train_batch([batch], [batch])
        model.eval_batch([batch], [batch])
    return learnt(network)


def without_layers():
    weights = [paddle.randn([WIDTH, WIDTH]) / 8 for _ in range(40)]
    for weight in weights:
        weight.stop_gradient = False
    for batch in batches():
        hidden = batch
        for weight in weights:
            hidden = paddle.tanh(hidden @ weight)
        hidden.square().mean().backward()
    return [weight.grad.numpy() for weight in weights]


def calling_forward_itself():
    model = deep()
    optimizer = paddle.optimizer.SGD(1e-2, parameters=model.parameters())
    for batch in batches():
        update(optimizer, model.forward(batch).square().mean())
    return learnt(model)


def a_late_large_batch():
    return train(deep(), batches([64, 100, 64, ROWS, 300, ROWS]))


def accumulation():
    model = deep()
    optimizer = paddle.optimizer.AdamW(1e-3, parameters=model.parameters(), grad_clip=nn.ClipGradByGlobalNorm(0.1))
    for index, batch in enumerate(batches([ROWS] * 4)):
        model(batch).square().mean().backward()
        if index % 2:
            optimizer.step()
            optimizer.clear_grad(set_to_zero=False)
    return learnt(model)


def its_own_recompute():
    from paddle.distributed.fleet.utils import recompute

    first, second = deep(2, norm=nn.LayerNorm), deep()
    optimizer = paddle.optimizer.SGD(1e-2, parameters=first.parameters() + second.parameters())
    for batch in batches():
        batch.stop_gradient = False
        update(optimizer, second(recompute(first, batch)).square().mean())
    return learnt(first, second)


def its_own_hooks():
    """They round what is saved, so the weights tell whether they ran."""
    first, second = smooth(2), deep()
    optimizer = paddle.optimizer.SGD(1e-2, parameters=first.parameters() + second.parameters())
    for batch in batches():
        with paddle.autograd.saved_tensors_hooks(lambda tensor: tensor.numpy().round(1), paddle.to_tensor):
            hidden = first(batch)
        update(optimizer, second(hidden).square().mean())
    return learnt(first, second)


ALL = [
    batch_norm_and_dropout,
    convolutions,
    gan,
    gradient_penalty,
    teacher_and_student,
    a_teacher_at_each_of_many_small_steps,
    two_losses_of_one_graph,
    mixed_precision,
    high_level_api,
    without_layers,
    calling_forward_itself,
    a_late_large_batch,
    accumulation,
    its_own_recompute,
    its_own_hooks,
]
