"""The keys and flags of each vision toolkit. docs/toolkit-keys.md lists them, with the releases that were read.

A table holds only what its toolkit has. For any other setting, the words for a program with no Trainer stand.
"""

from collections.abc import Mapping
from functools import partial

from paddle_trainer.analysis.wording.settings import SettingName

Table = Mapping[str, SettingName]

_option = partial(SettingName, within="keys.after_o", requires="one_option_list")  # -o a=1 b=2
_override = partial(SettingName, form="setting.override", within="keys")  # -o a=1 -o b=2
_flag = partial(SettingName, form="setting.flag", within="keys")  # --a 1 --b 2
_in_config = partial(SettingName, form="setting.yaml", within="keys.in_config")  # where no option reaches
_of_paddleocr = partial(SettingName, within="keys.of_paddleocr")
_of_paddleclas = partial(SettingName, within="keys.of_paddleclas")

# Scripts, for training and for deployment

_PADDLEOCR: Table = {
    "per_device_train_batch_size": _option("Train.loader.batch_size_per_card"),
    "per_device_eval_batch_size": _option("Eval.loader.batch_size_per_card"),
    "dataloader_num_workers": _option("Train.loader.num_workers", twins=("Eval.loader.num_workers",)),
    "eval_size": _in_config("Eval.dataset.transforms.DetResizeForTest.image_shape"),
    "input_side": _flag("--det_limit_side_len", fixed=(("--det_limit_type", "max"),)),
    "inference_batch_size": _flag("--rec_batch_num"),
}
_PADDLEDETECTION: Table = {
    "per_device_train_batch_size": _option("TrainReader.batch_size"),
    "per_device_eval_batch_size": _option("EvalReader.batch_size"),
    "dataloader_num_workers": _option("worker_num"),
    # Some heads lay out their anchors for `eval_size`, so the two must agree.
    "eval_size": _in_config("EvalReader.sample_transforms.Resize.target_size", twins=("eval_size",)),
    "inference_batch_size": _flag("--batch_size"),
}
_PADDLESEG: Table = {
    "per_device_train_batch_size": _flag("--batch_size"),
    "dataloader_num_workers": _flag("--num_workers"),
    "eval_size": _in_config(
        "test_config.crop_size",
        twins=("test_config.stride",),
        fixed=(("test_config.is_slide", True),),
        is_width_first=True,
    ),
    "inference_batch_size": _flag("--batch_size"),
}
_PADDLECLAS: Table = {
    "per_device_train_batch_size": _override("DataLoader.Train.sampler.batch_size"),
    "per_device_eval_batch_size": _override("DataLoader.Eval.sampler.batch_size"),
    "dataloader_num_workers": _override(
        "DataLoader.Train.loader.num_workers", twins=("DataLoader.Eval.loader.num_workers",)
    ),
    "eval_size": _in_config("DataLoader.Eval.dataset.transform_ops.CropImage.size", is_width_first=True),
    "inference_batch_size": _override("Global.batch_size"),
}
_SCRIPTS = {"ppocr": _PADDLEOCR, "ppdet": _PADDLEDETECTION, "paddleseg": _PADDLESEG, "ppcls": _PADDLECLAS}
_BATCH_OF_SAMPLER = {
    "ppocr": _option("Train.sampler.first_bs", twins=("Train.loader.batch_size_per_card",)),
    "ppcls": _override("DataLoader.Train.sampler.first_bs"),
}

# Libraries, which predict for a program of the user's

_PADDLEOCR_2: Table = {
    "input_side": _of_paddleocr("det_limit_side_len", fixed=(("det_limit_type", "max"),)),
    "inference_batch_size": _of_paddleocr("rec_batch_num"),
}
_PADDLEOCR_3: Table = {
    "input_side": _of_paddleocr("text_det_limit_side_len", fixed=(("text_det_limit_type", "max"),)),
    "inference_batch_size": _of_paddleocr("text_recognition_batch_size"),
    "onednn": _of_paddleocr("enable_mkldnn"),
}
_PADDLECLAS_LIBRARY: Table = {
    "inference_batch_size": _of_paddleclas("batch_size"),
}
_PADDLEX: Table = {
    "input_side": SettingName("limit_side_len", within="keys.of_text_detector", fixed=(("limit_type", "max"),)),
    "inference_batch_size": SettingName("batch_size", within="keys.of_paddlex"),
    "onednn": SettingName("PADDLE_PDX_ENABLE_MKLDNN_BYDEFAULT", within="keys.in_environment"),
}


def toolkit_in_charge(software: Mapping[str, str]) -> str | None:
    """Name the toolkit whose script runs the program, so that its user has keys and flags but no code to change."""
    if "paddleocr" in software:  # its release 2 calls the code of the scripts
        return None
    return next((name for name in _SCRIPTS if name in software), None)


def toolkit_settings(software: Mapping[str, str], *, has_sampler: bool) -> Table:
    """Return the table of the toolkit at work, or an empty one."""
    toolkit = toolkit_in_charge(software)
    if toolkit is None:
        return _library_settings(software)
    table = dict(_SCRIPTS[toolkit])
    if has_sampler and toolkit in _BATCH_OF_SAMPLER:
        table["per_device_train_batch_size"] = _BATCH_OF_SAMPLER[toolkit]
    if "paddlex" in software:
        return _launched_by_paddlex(table, has_own_batch_key=not (has_sampler and toolkit == "ppcls"))
    return table


def _library_settings(software: Mapping[str, str]) -> Table:
    if "paddleocr" in software:
        is_built_on_paddlex = "paddlex" in software and not software["paddleocr"].startswith("2.")
        return _PADDLEOCR_3 if is_built_on_paddlex else _PADDLEOCR_2
    if "paddlex" in software:
        return _PADDLEX
    if "paddleclas" in software:
        return _PADDLECLAS_LIBRARY
    return {}


def _launched_by_paddlex(table: Table, *, has_own_batch_key: bool) -> Table:
    """PaddleX writes the script's command itself. It has a key for the batch, and takes the rest from a config."""
    in_config = {"form": "setting.yaml", "within": "keys.in_config", "requires": "paddlex_config"}
    reachable = {
        setting: named._replace(**in_config)  # type: ignore[arg-type]
        for setting, named in table.items()
        if named.form != "setting.flag"
    }
    if has_own_batch_key:  # it never reaches PaddleClas's `first_bs`
        reachable["per_device_train_batch_size"] = _override("Train.batch_size")
    return reachable
