"""The model card of a ready crop model, from its config and the recorded image counts."""

import json
from collections import defaultdict
from collections.abc import Sequence

from huggingface_hub import EvalResult

from benchmarks.crop_models import (
    SCORE_TITLES,
    SUITE,
    UNSEEN_TITLES,
    compute_rate,
    format_scores,
    group_by_collection,
    sum_counts,
)
from benchmarks.result_files import Row, read_results, select_rows
from benchmarks.tables import format_table
from pestzoo.checkpoint import model_card
from pestzoo.models.hub_backbone import REPOSITORY
from scripts.crop_zoo.experiments import LEFT_OUT, SHIPPED
from scripts.crop_zoo.image_collections import (
    COLLECTIONS,
    MAX_IMAGE_COUNTS,
    TRAINING_COLLECTIONS,
    list_collections,
    list_training_collections,
)
from scripts.crop_zoo.taxonomy import SOURCE_CLASSES, SourceClass
from scripts.zoo_files import render_zoo_card

LIMITATIONS = {
    "crops": "Most crops come from one collection, so an image's background can decide the crop. "
    "Blueberry, cherry, peach, raspberry, soybean and strawberry have only a healthy class, and "
    "potato and squash have none. For the first six and squash, the label is thus no diagnosis.",
    "coffee": "Only picked leaves on a plain background show brown leaf spot, cercospora and leaf "
    "miner in its training images, and only leaves on the plant show red spider mite. So it will "
    "rarely find the first three on the plant. In BRACOL, the background alone often predicts the "
    "class.",
    "maize": "`maize leaf beetle or ladybird` includes ladybirds, which are natural enemies of "
    "pests.",
    "rice": "Its test images show the plots that it was trained on. The row for other plots is the "
    "better guide to your field.",
    "tomato": "Most classes come from one collection, so an image's background can decide between "
    "them. It confuses CCMT's leaf blight, septoria leaf spot and verticillium wilt. "
    "`tomato leaf blight` and `tomato virosis` do not say which blight or virus it is.",
}
BACKBONE_NOTICE = (
    f"The backbone is the unmodified `{REPOSITORY}`, which was trained on ImageNet-22k and not on "
    "crops. The calibration contains cluster centers of image features of all crops in "
    f"{', '.join(COLLECTIONS[name].title for name in TRAINING_COLLECTIONS)}, which the card of "
    "`crops` credits."
)


def render_crop_card(model: str, config_file: bytes) -> str:
    """Render the card of the ready `model`, whose config.json has the content `config_file`."""
    config, collections = json.loads(config_file), list_training_collections(model)
    name = f"{config['architecture']}.{model}"
    rows = select_rows(read_results(SUITE), model=model, kind=SHIPPED)
    scores = config["pestzoo"]["validation"]
    metadata = model_card.create_card_metadata(config, name, "", "test", scores)
    metadata.metrics = ["accuracy"]
    metadata.eval_results = [
        EvalResult(
            task_type="image-classification",
            dataset_type=collection,  # The Hub merges the results of equal types.
            dataset_name=COLLECTIONS[collection].title,
            dataset_split="test",
            metric_type="accuracy",
            metric_value=round(
                compute_rate(select_rows(rows, collection=collection), "correct"), 4
            ),
        )
        for collection in list_collections(model)
    ]
    sample_notice = (
        f"The model saw up to {MAX_IMAGE_COUNTS['train']} images of each class and collection. "
        "Each image has its collection's label. The mapping of those to the model's classes is "
        "model-labeled."
    )
    sections = {
        "Classes": _format_class_table(model, rows),
        "Data": "\n\n".join([sample_notice, *(COLLECTIONS[c].credit for c in collections)]),
        "Test scores": _format_test_scores(model),
    }
    adaptation_notice = (
        "It predicts one condition per image. To adapt it to your field, put five images of each "
        f"class in `my-field/CLASS/`, and run `pestzoo train my-field --model {model} --out DIR`."
    )
    limitations = filter(None, [adaptation_notice, LIMITATIONS.get(model), BACKBONE_NOTICE])
    return render_zoo_card(name, config_file, metadata, sections, "\n\n".join(limitations))


def _format_class_table(model: str, rows: Sequence[Row]) -> str:
    sources: dict[str, list[SourceClass]] = defaultdict(list)
    for source in SOURCE_CLASSES.values():
        if source.is_in_scope(model) and source.collection in TRAINING_COLLECTIONS:
            sources[source.get_label(model)].append(source)
    rows = [row for row in rows if row["collection"] in TRAINING_COLLECTIONS]
    table = [["Class", "Collections", "Pathogen or pest", "Test images", "Recall", "Notes"]]
    for label, classes in sorted(sources.items()):
        class_rows = select_rows(rows, crop=classes[0].crop, condition=classes[0].condition)
        table.append(
            [
                f"`{label}`",
                ", ".join(dict.fromkeys(COLLECTIONS[c.collection].title for c in classes)),
                ", ".join(dict.fromkeys(c.agent for c in classes if c.agent)),
                str(sum_counts(class_rows, "images")),
                f"{100 * compute_rate(class_rows, 'correct'):.0f}" if class_rows else "",
                " ".join(
                    f"{COLLECTIONS[c.collection].title}: {c.note}." for c in classes if c.note
                ),
            ]
        )
    return format_table(table).strip()


def _format_test_scores(model: str) -> str:
    seen, unseen = (group_by_collection(model, is_unseen=flag) for flag in (False, True))
    paragraphs = [
        f"These are percentages of up to {MAX_IMAGE_COUNTS['test']} test images of each class and "
        "collection, without duplicates of its training images, at the default thresholds.",
        _format_score_table(seen, is_unseen=False),
    ]
    if not unseen:
        notice = (
            "**It has not been tested on another collection.** The crop models that have been are "
            "far less accurate there, so expect the same in your field."
        )
        return "\n\n".join([*paragraphs, notice])
    summary = (
        f"**Top-1 accuracy is {_format_range(seen)} on the collections that it was trained on, and "
        f"{_format_range(unseen)} on others.** Expect the second in your field. An image of a "
        "class that the model lacks counts as wrong."
    )
    if any(rows[0]["kind"] == LEFT_OUT for rows in unseen.values()):
        summary += ' "Left out" is the same recipe, trained without that collection.'
    return "\n\n".join([*paragraphs, summary, _format_score_table(unseen, is_unseen=True)])


def _format_score_table(groups: dict[str, list[Row]], *, is_unseen: bool) -> str:
    header = ["Collection", *(UNSEEN_TITLES if is_unseen else SCORE_TITLES)]
    rows = [[title, *format_scores(group, is_unseen=is_unseen)] for title, group in groups.items()]
    return format_table([header, *rows]).strip()


def _format_range(groups: dict[str, list[Row]]) -> str:
    percentages = sorted(round(100 * compute_rate(rows, "correct")) for rows in groups.values())
    return " to ".join(map(str, dict.fromkeys([percentages[0], percentages[-1]]))) + "%"
