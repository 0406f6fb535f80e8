"""The replication's conditions, contrasts and sizes."""

import mechtask as mt

SMALL, MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{size}" for size in ("135M", "360M", "1.7B"))

# A condition gains seeds until its difference from its group's first is known to this precision.
PRECISION = 0.08
PER_SEED = 3
# A run's model and task, and the most seeds for its masks and for its cues.
MAIN_RUNS = {
    "agnews-1.7B": (LARGE, "agnews", (48, 35)),
    "sst2-1.7B": (LARGE, "sst2", (96, 96)),
    "trec-1.7B": (LARGE, "trec", (48, 48)),
    "sst2-360M": (MEDIUM, "sst2", (96, 96)),
}

Conditions = dict[str, mt.Condition | mt.InterventionLike]
MASKS: Conditions = {
    "temp": mt.keeping("temp"),
    "Normal ICL": None,
    "Zero-shot": mt.Condition(shots=0),
    **{
        names: mt.keeping(names)
        for names in ("cont", "stop", "temp+stop", "cont+stop", "temp+cont")
    },
    "label+breaks": mt.keeping("label+breaks"),
    "cont+breaks": mt.keeping("cont+breaks"),
    "random as temp": mt.keep(mt.kept("temp").twin()),
}
CUES: Conditions = {
    "Random_fixed": mt.Condition(cues="random_fixed"),
    "Random_nonfixed": mt.Condition(cues="random_nonfixed"),
    "Random_nonfixed, seen query cues": mt.Condition(cues="random_nonfixed_seen_query"),
    "Random_fixed, fresh query cues": mt.Condition(cues="random_fixed_fresh_query"),
}

# Each question's paired differences: the first condition minus the second.
CONTRASTS = {
    "template": [("temp", "cont"), ("temp", "Zero-shot"), ("temp", "Normal ICL")],
    "labels": [("temp", "label+breaks"), ("temp", "random as temp"), ("temp", "cont+breaks")],
    "repetition": [
        ("Random_fixed", "Random_nonfixed"),
        ("Random_fixed", "Random_nonfixed, seen query cues"),
        ("Random_fixed", "Random_fixed, fresh query cues"),
    ],
}

# The rest runs on SST2. The smallest model is above the majority class, but only by ten points,
# and flipped labels hardly move it. That is too little for a study of what keeps or restores it.
SCRIPTS = {
    "tables": f"paper --model {SMALL} --precision {PRECISION} --per-seed {PER_SEED} --seeds 96 "
    "--calibrate",
    "compression": f"kv_compression --model {MEDIUM} --seeds 32 --per-seed 4 --keep temp "
    "--shots 4 16",
    "discovery": f"discover --model {MEDIUM} --seeds 16 --per-seed 8 --shares 0.5",
    "patching": f"patching --model {MEDIUM} --seeds 32 --per-seed 4 --balanced "
    "--roles label indicator output_break --points k v --directions restore "
    "--sweeps from --layers 0,8,16,24",
}
