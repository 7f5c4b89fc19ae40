"""Open a dataset in nuscenes-devkit, then draw the frames of its first scene three times.

`nuscenes_speed.py` runs this as `devkit_session.py DATA`.
"""

import json
import sys
import time
from pathlib import Path

import matplotlib.pyplot as plt
from nuscenes.nuscenes import NuScenes

root = Path(sys.argv[1])
devkit = NuScenes(next(root.glob("v1.0-*")).name, str(root), verbose=False)
print("READY", time.time())
plt.switch_backend("agg")
call_times_s = []
draw_times_s = []
for sample in devkit.sample[: devkit.scene[0]["nbr_samples"]] * 3:
    if Path(devkit.get_sample_data_path(sample["data"]["CAM_FRONT"])).exists():
        start = time.perf_counter()
        devkit.render_pointcloud_in_image(sample["token"], pointsensor_channel="RADAR_FRONT", verbose=False)
        call_times_s.append(time.perf_counter() - start)
        plt.gcf().canvas.draw()
        draw_times_s.append(time.perf_counter() - start)
        plt.close("all")
print(json.dumps({"called": call_times_s, "drawn": draw_times_s}))
