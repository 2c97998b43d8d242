"""One run of surestep on a batched simulator. Its last line is the result, as JSON."""

from functools import partial

import torch

from benchmarks.batched_race import Race


def main() -> None:
    race = Race()
    import surestep as ss  # within the time

    def after_update(row: dict, agent: ss.Agent) -> None:
        race.after_update(row["steps"], lambda seen: torch.as_tensor(agent.predict(seen)))

    run = {"steps": race.steps, "seed": race.seed, "device": race.device} | race.settings
    ss.train(partial(race.simulator, device=race.device), callback=after_update, quiet=True, **run)


if __name__ == "__main__":
    main()
