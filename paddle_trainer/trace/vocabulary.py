"""Tells the name of a field, such as `gt_bbox` or `res2a_branch2a`, from data: it is made of the trade's own words."""

import functools
import re

# no message: a list of words
_TEXT = (
    # Data
    "annotation answer array attr attribute audio aug augment augmented batch bbox boundary box buf buffer cache "
    "cached caption category center channel char chosen class cls coord corpus crop crowd curr current data dataset "
    "decoded depth det detection difficult doc document edge encoded entity entry example feat feature field file "
    "flip flow fps frame graph gray grid gt heatmap height id idx im image img index indices info input instance item "
    "joint key keypoint label landmark len length lmk map mask matrix mel mesh meta metadata name node noise offset "
    "ori orig origin original pad padded padding pair patch path pixel point poly polygon pos pose position prompt "
    "proposal query question ratio raw record ref reference region rejected relation resized response rgb roi row "
    "sample seg segm segment segmentation semantic sentence seq sequence shape size source span spec spectrogram src "
    "table tag target tensor text tgt tile token trans transform type value vector video vocab voxel wav wave "
    "waveform width word worker "
    # Training
    "acc accuracy act action activation adam advantage all alpha auc aux average avg backward best beta bias bleu ce "
    "checkpoint ckpt coef config cost count counter decay delta dev dice ema end epoch err error eval evaluation "
    "factor final first fleet forward gamma global grad gradient hist history infer iou iter iteration kl last latest "
    "learning level list loader local log logit loss lr mae max mean memory metric min miou mode moment momentum mse "
    "neg negative new next nll num obs old opt optim optimizer param parameter past per perplexity positive ppl "
    "precision pred predict prediction prev prob probability queue rank rate recall reg replay result reward rouge "
    "run running scale scaler schedule scheduler score seed snapshot start stat state std step student sum task "
    "teacher temperature test threshold time top topk total train training val valid validation var weight window "
    # Layers
    "adapter aspp att attention attn backbone base bb blk block bn body bottleneck branch cell classifier conv core "
    "cross dec decoder deconv dense disc discriminator down downsample drop dropout dw emb embed embedding enc "
    "encoder expand expert fc feed ffn fn fpn fuse fusion gate gelu gen generator group gru head hidden identity in "
    "inner inter intermediate kernel kv lateral layer layernorm linear lm ln logits lora lstm main mid middle mlp "
    "model module moe neck net network norm out output pool pooler pooling post pre proj projection pw qkv reduce "
    "relu res residual rnn rope rotary route router rpn se self shared short shortcut sigmoid silu skip softmax stage "
    "stem tanh tip transformer transition unit up upsample yolo "
    # Joining words
    "and by extra has is no of other to use using with "
)
_WORDS = frozenset(_TEXT.split())
_PIECE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+")
# Few enough that the letters and digits of a token cannot pass for those of `x1` or `conv_3b`.
_MOST_PIECES = 6
_MOST_LONE_LETTERS = 2
_MOST_DIGITS = 4
_LONG_RUN = re.compile(r"[0-9]{5}|[a-z]{20}|[A-Z]{14}")
_SHORTEST_TOKEN = 8
_SHORTEST_MEAN_WORD = 3


@functools.lru_cache(maxsize=1024)  # the paths of layers repeat a few names
def is_field_name(text: str) -> bool:
    """Tell whether a text is a short identifier that is made of common words of machine learning."""
    if not re.fullmatch(r"[A-Za-z0-9_]{1,64}", text):
        return False
    pieces = [piece.lower() for piece in _PIECE.findall(text)]
    letters = [piece for piece in pieces if not piece.isdigit()]
    words = [piece for piece in letters if len(piece) > 1]
    return (
        len(pieces) <= _MOST_PIECES
        and len(letters) - len(words) <= _MOST_LONE_LETTERS
        and sum(map(str.isdigit, text)) <= _MOST_DIGITS
        and all(map(_is_known, words))
    )


def looks_like_code(name: str) -> bool:
    """Tell whether a name is an identifier of any words. Random text falls into pieces too short or long for words."""
    if not (name.isascii() and name.isidentifier()) or _LONG_RUN.search(name):
        return False
    parts = [part for part in name.split("_") if len(part) >= _SHORTEST_TOKEN]
    return all(len(part) >= _SHORTEST_MEAN_WORD * len(_PIECE.findall(part)) for part in parts)


def _is_known(word: str) -> bool:
    singulars = (word, word.removesuffix("s"), word.removesuffix("es"), word.removesuffix("ies") + "y")
    return not _WORDS.isdisjoint(singulars)
