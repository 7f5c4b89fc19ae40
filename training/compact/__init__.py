"""The compact model: a small network that predicts dense motion from three frames."""
