"""Atari preprocessing as in DQN (Mnih et al. 2015), with sticky actions (Machado et al. 2018)."""

import importlib
import re
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from surestep.errors import InputError, missing_extra, summary
from surestep.settings.run import ATARI_STANDARD, EnvSettings

# Ids that look like games. Without ale-py there is no list of games, so of the bare ids, such as
# Pong-v4, only those of the TRPO paper's seven games are recognised.
_GAME_ID = re.compile(
    r"(?i)ALE/.*|\w+NoFrameskip(-v\d+)?|(BeamRider|Breakout|Enduro|Pong|Qbert|Seaquest|SpaceInvaders)-v\d+"
)
_PRESET_HINT = " The preset atari sets frame_size, and so does a run's record."


class AtariPreprocessing(gym.Wrapper):
    """All of the Atari preprocessing in one wrapper.

    It does no-op starts, frame skipping, the maximum of the last two frames, resizing and frame
    stacking. An observation is uint8 [frame_stack, frame_size, frame_size]. With the setting
    `life_loss`, a step that loses a life but not the game sets `info["life_lost"]`.

    The wrapper drives the emulator itself, and reads the screen only for the frames that are used.
    It also implements sticky actions itself, because the emulator leaves its last action out of a
    saved state.

    Args:
        env: The game, with grey frames and without the emulator's own sticky actions.
        settings: The settings of the preprocessing, from `with_preprocessing`.
        stickiness: The probability, in each frame, that the previous action is repeated.
    """

    def __init__(self, env: gym.Env, settings: EnvSettings, stickiness: float) -> None:
        super().__init__(env)
        try:
            self._cv2: Any = importlib.import_module("cv2")
        except ImportError:
            raise missing_extra("Atari's preprocessing", "atari") from None
        core: Any = env.unwrapped
        self._ale, self._settings, self._stickiness = core.ale, settings, stickiness
        by_name = {action.name: action for action in self._ale.getLegalActionSet()}
        self._actions = [by_name[name] for name in core.get_action_meanings()]
        self._noop, fire = by_name["NOOP"], by_name["FIRE"]
        self._fire_action = fire if settings.auto_fire and fire in self._actions else None
        self.skip, side = settings.frame_skip or 1, settings.frame_size or 1
        shape = settings.frame_stack or 1, side, side
        self.observation_space = gym.spaces.Box(0, 255, shape, np.uint8)
        self.metadata = {**env.metadata, "render_fps": max(1, round(60 / self.skip))}
        self._screens = np.zeros((2, *self._ale.getScreenDims()), np.uint8)
        self._stack = np.zeros(self.observation_space.shape, np.uint8)
        self._sticky_action = self._noop

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        self.env.reset(seed=seed, options=options)
        ale, noop_max = self._ale, self._settings.noop_max
        self._sticky_action = self._noop
        for _ in range(self.np_random.integers(1, noop_max + 1) if noop_max else 0):
            ale.act(self._noop)
            if ale.game_over():
                ale.reset_game()
        self._press_fire()
        ale.getScreenGrayscale(self._screens[0])
        self._stack = np.repeat(self._resize(self._screens[0])[None], len(self._stack), 0)
        return self._stack.copy(), {"lives": ale.lives()}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        ale, wanted, lives, reward = self._ale, self._actions[action], self._ale.lives(), 0.0
        # Frames count up to 0, so the last two frames are numbers -1 and 0.
        for frame, chance in enumerate(self.np_random.random(self.skip).tolist(), 1 - self.skip):
            if chance >= self._stickiness:
                self._sticky_action = wanted
            reward += ale.act(self._sticky_action)
            if frame >= -1:
                ale.getScreenGrayscale(self._screens[-frame])
        # Games draw some sprites on every other frame only.
        screen = np.maximum(*self._screens) if self.skip > 1 else self._screens[0]
        self._stack = np.concatenate([self._stack[1:], self._resize(screen)[None]])
        info = {"lives": ale.lives()}
        if info["lives"] < lives and not ale.game_over():
            reward += self._press_fire()
            if self._settings.life_loss:
                info["life_lost"] = True
        ended = ale.game_over(with_truncation=False), ale.game_truncated()
        return self._stack.copy(), reward, *ended, info

    def get_state(self) -> Any:
        """Return the emulator's state, the frame stack and the sticky action, for a checkpoint."""
        return self._ale.cloneState(include_rng=True), self._stack, self._sticky_action.name

    def set_state(self, state: Any) -> None:
        """Restore a state that `get_state` returned."""
        emulator, self._stack, action_name = state
        self._ale.restoreState(emulator)
        self._sticky_action = type(self._noop)[action_name]

    def _press_fire(self) -> float:
        """Press FIRE if `auto_fire` is on and the game has that button, and return the reward.

        Some games wait for FIRE, which may never be a policy's most likely action.
        """
        if self._fire_action is None:
            return 0.0
        presses = [self._noop] * self.skip + [self._fire_action] * self.skip
        return float(sum(map(self._ale.act, presses)))

    def _resize(self, screen: np.ndarray) -> np.ndarray:
        return self._cv2.resize(screen, self._stack.shape[1:], interpolation=self._cv2.INTER_AREA)


def register_games(wanted_id: str) -> None:
    """Import ale-py if it is installed, which registers its games with Gymnasium.

    If ale-py is missing and `wanted_id` looks like a game, raise an error with the install command.
    """
    try:
        ale_py = importlib.import_module("ale_py")
    except ImportError:
        if _GAME_ID.fullmatch(wanted_id):
            raise missing_extra(wanted_id, "atari") from None
    else:
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # hides each process's banner


def is_game(spec: EnvSpec | None) -> bool:
    """Return whether an entry of Gymnasium's registry is an Atari game."""
    return spec is not None and spec.entry_point == "ale_py.env:AtariEnv"


def with_preprocessing(settings: EnvSettings, spec: EnvSpec | None) -> EnvSettings:
    """Return the settings with every Atari default filled in, so that a run records them all.

    Raise InputError if a preprocessing setting is given where it would have no effect.
    """
    given = [name for name in ATARI_STANDARD if getattr(settings, name) not in (None, False)]
    if spec is None or not is_game(spec):
        if given:
            raise InputError(
                f"{given[0]} is for Atari games named by an id, such as ALE/Pong-v5.{_PRESET_HINT}"
            )
        return settings
    arguments = {**spec.kwargs, **settings.env_args}
    unusual = [name for name in ("continuous", "sound_obs") if arguments.get(name)]
    if arguments.get("obs_type") == "ram":
        unusual.append("obs_type=ram")
    if unusual or settings.atari_preprocessing is False:
        if given:
            cause = unusual[0] if unusual else "--no-atari-preprocessing"
            raise InputError(
                f"{given[0]} cannot be used with {cause}: the game runs as it is.{_PRESET_HINT}"
            )
        return settings.replace(atari_preprocessing=False)
    if name := min({"frameskip", "obs_type"} & settings.env_args.keys(), default=None):
        raise InputError(
            f"The preprocessing takes grey frames and skips them itself, so {name} would have no "
            "effect. Use --frame-skip, or --no-atari-preprocessing."
        )
    unset = {name: each for name, each in ATARI_STANDARD.items() if getattr(settings, name) is None}
    return settings.replace(**unset)


def make_game(spec: EnvSpec, settings: EnvSettings, arguments: dict[str, Any]) -> gym.Env:
    """Make an Atari game, with the preprocessing that the settings ask for.

    `settings` must come from `with_preprocessing`. `arguments` are keywords for `gym.make`.
    """
    register_games(spec.id)
    if not settings.atari_preprocessing:
        return _load(spec, arguments)
    merged = {**spec.kwargs, **arguments}
    stickiness = merged.get("repeat_action_probability", 0.25)
    if not (isinstance(stickiness, int | float) and 0 <= stickiness <= 1):
        raise InputError(f"repeat_action_probability must be from 0 to 1; got {stickiness!r}.")
    bare = {"repeat_action_probability": 0.0, "obs_type": "grayscale", "max_episode_steps": None}
    game = AtariPreprocessing(_load(spec, arguments | bare), settings, stickiness)
    # TimeLimit repeats the emulator's own limit, so that evaluation can see that the game has one.
    frames = merged.get("max_num_frames_per_episode") or 0
    limit = arguments.get("max_episode_steps") or -(-frames // game.skip)
    return gym.wrappers.TimeLimit(game, limit) if limit else game


def _load(spec: EnvSpec, arguments: dict[str, Any]) -> gym.Env:
    """Make the game without preprocessing, and explain the error if its ROM cannot be read."""
    try:
        return gym.make(replace(spec, order_enforce=False), **arguments)
    except OSError as error:
        cause = " ".join(summary(error).split())
        raise InputError(
            f"The ROM of {spec.id} is missing or damaged ({cause}). ale-py ships its ROMs: "
            "reinstall it, or correct ALE_ROMS_DIR."
        ) from None
