"""`knn-xp tune`: compare models on a data file, and optionally save the best."""

from argparse import Namespace

from knn_xp.cli import data_report, options
from knn_xp.cli.candidates import calibrate_winner, fit_model, select_model_names
from knn_xp.cli.comparison import Comparison
from knn_xp.cli.comparison_report import describe_comparison, describe_feature_weights
from knn_xp.cli.dataset import Dataset
from knn_xp.cli.files import outputs
from knn_xp.cli.model_files import save_model


def run(args: Namespace) -> int:
    outputs.check_paths(args)
    options.create_context(args)  # refuses a missing GPU before any file is read
    dataset = Dataset(args)
    names = select_model_names(args, dataset)
    comparison = Comparison(args, dataset, names)

    opening = data_report.describe_data(args, dataset, names)
    result = data_report.prepend_notes(comparison.result, opening, dataset)
    fit_lines = []
    try:
        weighted_fit = None
        if "weighted-knn" in names:
            k = comparison.find_best(["weighted-knn"]).value
            weighted_fit = fit_model("weighted-knn", k, args, dataset)
            fit_lines += describe_feature_weights(weighted_fit.feature_weights)
        if args.save is not None:
            fit = weighted_fit if comparison.winner_name == "weighted-knn" else None
            fit = fit or fit_model(comparison.winner_name, comparison.winner.value, args, dataset)
            if len(result.settings) > 1:
                calibrate_winner(fit, names, args, dataset)
            fit_lines.append(save_model(args.save, fit, dataset))
    finally:  # A failure to save must not lose the report.
        closing = describe_comparison(args, dataset, comparison, fit_lines)
        outputs.write_results(args, result, [repr(result), *closing])
    return 0
