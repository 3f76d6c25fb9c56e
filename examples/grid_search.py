"""An unchanged scikit-learn search, on every node of the job.

sbatch --nodes=2 --ntasks-per-node=1 --cpus-per-task=2 --mem=1G --wrap 'python examples/grid_search.py'
"""

from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC

import slurmkit

images, digits = load_digits(return_X_y=True)
search = GridSearchCV(SVC(), {"C": [0.1, 1, 10], "gamma": [0.0001, 0.001]}, cv=3, n_jobs=-1)
with slurmkit.Executor() as pool, pool.as_joblib_backend():
    search.fit(images, digits)
print(f"{pool.max_workers} workers found {search.best_params_}, which scores {search.best_score_:.2f}")
