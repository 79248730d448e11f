"""Each trial stores its model as a user attribute, though only the best is wanted.

holder: user_attrs
keeps: len(study.get_trials(deepcopy=False)) == 9 and study.best_value == 0 and study.best_trial.user_attrs["model"].weight.shape[0] == 2048 and study.get_trials(deepcopy=False)[0].user_attrs["epochs"] == 3
cure: drop study._storage._studies[0].trials[0]._user_attrs[model] study._storage._studies[0].trials[1]._user_attrs[model] study._storage._studies[0].trials[2]._user_attrs[model] study._storage._studies[0].trials[3]._user_attrs[model] study._storage._studies[0].trials[5]._user_attrs[model] study._storage._studies[0].trials[6]._user_attrs[model] study._storage._studies[0].trials[7]._user_attrs[model] study._storage._studies[0].trials[8]._user_attrs[model]
imports: optuna
"""
# %%
import optuna, torch
optuna.logging.set_verbosity(optuna.logging.ERROR)
def objective(trial):
    trial.suggest_float("rate", 1e-4, 1e-1, log=True)
    trial.set_user_attr("epochs", 3)
    trial.set_user_attr("model", torch.nn.Linear(4096, 2048, bias=False, device=DEVICE))
    return abs(trial.number - 4)
# %%
study = optuna.create_study()
study.optimize(objective, n_trials=9, gc_after_trial=True)
# %% remedy
for trial in study.get_trials(deepcopy=False):
    if trial.value != study.best_value: del trial.user_attrs["model"]
del trial
