"""Edits between two runs, and whether a task's result may be reused after each.

Each case has a script that defines the task `f§` and its argument `ARG§`, and perhaps other files. `§` becomes the
case's number, so that all cases can share a process. In `{old|new}`, the first run has one text and the second the other.
"""

SAME = {
    "nothing changed": "def f§(x): return x\nARG§ = 1",
    "comment above": "{|# a\n# b\n}def f§(x): return x\nARG§ = 1",
    "comment inside": "def f§(x):\n{|    # why\n\n}    y = x + 1{|  # c}\n    return y\nARG§ = 1",
    "docstring": "def f§(x):\n    {|'Adds.'}\n    return x + 1.5\nARG§ = 1",
    "comment above an inner class": "{|#\n}def f§(x):\n    class A:\n        '{a|b}'\n        n = 2\n    return A.n\nARG§ = 1",
    "definitions reordered": "{def a§(): return 1\ndef b§(): return 2|def b§(): return 2\ndef a§(): return 1}\n"
    "def f§(x): return a§() + b§()\nARG§ = 1",
    "unused function and global": "K§ = {1|2}\ndef h§(): return {1|2}\ndef f§(x): return x\nARG§ = 1",
    "unused function in a module": {
        "": "import lib§\ndef f§(x): return lib§.h(x)\nARG§ = 1",
        "lib§.py": "{|# new\n}import threading\nLOCK = threading.Lock()\ndef h(x):\n    with LOCK: return x\ndef g(): return {1|22}",
    },
    "unused function in a module whose class is pickled": {
        "": "import lib§, pickle\ndef f§(x): return len(pickle.dumps(lib§.C()) + pickle._dumps(lib§.C()))\nARG§ = 1",
        "lib§.py": "class C: pass\ndef g(): return {1|22}",
    },
    "set of strings": "def f§(x): return sorted(x)\nARG§ = set('abcdefgh')",
    "frozenset of strings": "def f§(x): return sorted(x)\nARG§ = frozenset('abcdefgh')",
    "set of tuples in a global": "S§ = set(zip('abcdef', 'ghijkl'))\ndef f§(x): return sorted(S§)\nARG§ = 1",
    "set in the code": "def f§(x): return x in \\{'ab', 'cd', 'ef', 'gh'}\nARG§ = 1",
    "dataclass": "{|#\n}@dataclasses.dataclass\nclass C§:\n    a: int\n    b: list = dataclasses.field(default_factory=list)\n"
    "def f§(x): return C§(x.a + 1)\nARG§ = C§(1)",
    "enum": "class E§(enum.Flag):\n    A = 1\n    B = 2\n{|E§.A or E§(3)}\ndef f§(x): return x\nARG§ = E§.A",
    "namedtuple under another name": "P§ = collections.namedtuple('Point', 'a b')\ndef f§(x): return x\nARG§ = P§(1, 2)",
    "class made in a function": "def make§():\n    @dataclasses.dataclass\n    class A:\n        n: int\n"
    "    return lambda x: A(x)\nf§ = make§()\nARG§ = 1",
    "sentinel": "NONE§ = object()\ndef f§(x): return NONE§\nARG§ = NONE§",
    "equal strings that are one object or two": "def f§(x): return x\nARG§ = {[['abab'], 'abab']|[['ab' * len('ab')], 'abab']}",
    "array": "def f§(x): return x.sum()\nARG§ = np.arange(9.0)",
    "long doubles": "def f§(x): return int(x.sum())\nARG§ = np.zeros(9, np.longdouble) + 1",
    "array laid out otherwise": "def f§(x): return x.sum()\nARG§ = {np.eye(3, k=1)|np.eye(3, k=-1).T}",
    "DataFrame built otherwise": "def f§(x): return int(x.b.sum())\n"
    "ARG§ = {pd.DataFrame(dict(a=[1, 2], b=[3, 4], c=['x', 'y']))|pd.DataFrame(dict(a=[1, 2])).assign(b=[3, 4], c=['x', 'y'])}",
    "seeded generator": "def f§(x): return copy.deepcopy(x).random()\nARG§ = np.random.default_rng(1)",
    "random's own functions": "from random import random as r§\ndef f§(x): return r§() < 2\nARG§ = 1",
    "long chain": "class N§: pass\ndef f§(x): return 1\nARG§ = None\nfor _ in range(3000):\n"
    "    n§ = N§(); n§.next = ARG§; ARG§ = n§",
    "cycle": "def f§(x): return len(x)\nARG§ = [1]\nARG§.append(ARG§)",
    "estimator": "from sklearn.linear_model import Ridge\ndef f§(x): return x.alpha\nARG§ = Ridge(2.0)",
    "variable of the job": "os.environ['SLURM_RESTART_COUNT'] = '{1|2}'\n"
    "def f§(x): return bool(os.environ['SLURM_RESTART_COUNT'])\nARG§ = 1",
    "input written again": {"": "def f§(x): return x.read_text()\nARG§ = Path('in§')", "in§": "a"},
    "output": "def f§(x): return x.write_text('a')\nARG§ = Path('out§')",
    "output of a program": "def f§(x): return os.system(f'echo a > \\{x}')\nARG§ = Path('out§')",
    "output that was renamed": "def f§(x):\n    (t := x.with_suffix('.tmp')).write_text('a')\n    return t.replace(x)\n"
    "ARG§ = Path('out§')",
    "log": "LOG§ = Path('log§')\nprint(1, file=LOG§.open('a'))\ndef f§(x):\n    with LOG§.open('a') as log: print(x, file=log)\nARG§ = 1",
    "output folder": "OUT§ = Path('out§')\ndef f§(x):\n    OUT§.mkdir(exist_ok=True)\n    (OUT§ / 'a').write_text('1')\n"
    "{|(OUT§ / 'b').touch()}\nARG§ = 1",
    "other file in a folder": {
        "": "def f§(x): return (x / 'a').read_text()\nARG§ = Path('data§')",
        "data§/a": "a",
        "data§/b": "{b|c}",
    },
    "output beside listed inputs": {
        "": "def f§(x): return (x / 'sum.out').write_text(str(len(list(x.glob('*.in')))))\nARG§ = Path('data§')",
        "data§/a.in": "a",
    },
    "folder in which a program starts": {
        "": "def f§(x): return subprocess.check_output(['cat', 'a'], cwd=x)\nARG§ = Path('data§')",
        "data§/a": "a",
        "data§/slurm-7.out": "{a|b}",
    },
    "module's shared library": {
        "": "import lib§\ndef f§(x): return lib§.C.abs(x)\nARG§ = -1",
        "lib§.py": "import ctypes\nC = ctypes.CDLL(None)",
    },
    "module's archive of arrays": {
        "": "np.savez('z§', a=[1])\nimport lib§\ndef f§(x): return int(lib§.Z['a'][0])\nARG§ = 1",
        "lib§.py": "import numpy\nZ = numpy.load('z§.npz')",
    },
    "path that only the driver writes": "def f§(x): return x[0]\nARG§ = (1, Path('summary§'))\n{|ARG§[1].touch()}",
}

DIFFERENT = {
    "body": "def f§(x): return x + {1|2}\nARG§ = 1",
    "constant's type": "def f§(x): return repr(x + {1|1.0})\nARG§ = 1",
    "keyword's name": "def f§(x): return dict({a|b}=x)\nARG§ = 1",
    "reach of a try": "def f§(x):\n    try:\n        try:\n            a = 1\n{            |        except KeyError: return 1\n        }"
    "b = [][x]\n{        except KeyError: return 1\n|}    except IndexError: return 2\nARG§ = 1",
    "default": "def f§(x, k={1|2}): return x + k\nARG§ = 1",
    "default of a cached task": "@functools.cache\ndef f§(x, k={1|2}): return x + k\nARG§ = 1",
    "argument of a decorating class": "class D§:\n    def __init__(self, k): self.k = k\n"
    "    def on(self, g): return functools.update_wrapper(self, g)\n    def __call__(self, x): return self.k\n"
    "@D§({1|2}).on\ndef f§(x): pass\nARG§ = 1",
    "formatter": "import logging\ndef f§(x): return x.datefmt\nARG§ = logging.Formatter(datefmt='{a|b}')",
    "folder that a forked child reads": {
        "": "def f§(x):\n    if not (pid := os.fork()): os._exit(len((x / 'a').read_text()))\n"
        "    return os.waitpid(pid, 0)[1]\nARG§ = Path('data§')",
        "data§/a": "{a|bb}",
    },
    "class of a pickled model": {
        "": "import pickle, lib§\nPath('in§').write_bytes(pickle.dumps(lib§.Model()))\n"
        "def f§(x): return lib§ and pickle.loads(x.read_bytes()).predict()\nARG§ = Path('in§')",
        "lib§.py": "class Model:\n    def predict(self): return {1|22}",
    },
    "index beside an input": {
        "": "def f§(x): return os.popen(f'cat \\{x}.bai').read()\nARG§ = Path('in§.bam')",
        "in§.bam.bai": "{a|b}",
    },
    "label in another folder": {
        "": "def f§(x): return (x.parent.parent / 'labels§' / x.name).read_text()\nARG§ = Path('images§/a')",
        "labels§/a": "{a|b}",
    },
    "path in a module that only the task imports": {
        "": "def f§(x):\n    import lib§\n    return lib§.IN.read_text()\nARG§ = 1",
        "lib§.py": "import pathlib\nIN = pathlib.Path('in§')",
        "in§": "{a|b}",
    },
    "folder that Python and a program both read": {
        "": "def f§(x): return (x / 'a').read_text(), subprocess.check_output('cat *', shell=True, cwd=x)\nARG§ = Path('data§')",
        "data§/a": "a",
        "data§/b": "{a|b}",
    },
    "file that the driver has cached": {
        "": "@functools.cache\ndef h§(): return open('in§').read()\nh§()\ndef f§(x): return h§()\nARG§ = 1",
        "in§": "{a|b}",
    },
    "returned output that was deleted": "{|os.remove('out§')}\ndef f§(x):\n    (out := Path('out§')).touch()\n    return out\nARG§ = 1",
    "annotation that is read": "import typing\ndef h§(a: {int|float}): pass\n"
    "def f§(x): return typing.get_type_hints(h§)['a'].__name__\nARG§ = 1",
    "module that a library imports by name": {
        "": "import pydoc\ndef f§(x): return pydoc.locate(x)()\nARG§ = 'lib§.h'",
        "lib§.py": "def h(): return {1|22}",
    },
    **{
        f"imported module that {way} finds by name": {
            "": f"import lib§, pickle, pkgutil, pydoc, yaml\ndef f§(x): return lib§.g() + {look_up}()\nARG§ = {name}",
            "lib§.py": "def g(): return 1\ndef h(): return {1|22}",
        }
        for way, look_up, name in [
            ("pydoc", "pydoc.locate(x)", "'lib§.h'"),
            ("import_module", "pkgutil.resolve_name(x)", "'lib§:h'"),
            ("pickle", "pickle.loads(x)", "b'clib§\\nh\\n.'"),
            ("YAML", "yaml.full_load(x)", "'!!python/name:lib§.h'"),
        ]
    },
    **{
        f"{what} in a module that {way}": {
            "": f"import pydoc, settings§\n{change}\ndef f§(x):\n    {load}\n    return h()\nARG§ = 1",
            "settings§.py": "K = 0",
            "lib§.py": f"import os, settings§\ndef h(): return {read}",
        }
        for what, change, read in [
            ("driver's setting", "settings§.K = {1|22}", "settings§.K"),
            ("variable", "os.environ['K§'] = '{1|22}'", "os.getenv('K§')"),
        ]
        for way, load in [("a task imports", "from lib§ import h"), ("a library finds", "h = pydoc.locate('lib§.h')")]
    },
    "module that is loaded by its file's name": {
        "": "import importlib.util as util\ndef f§(x):\n    spec = util.spec_from_file_location('a', 'conf§/a.py')\n"
        "    spec.loader.exec_module(module := util.module_from_spec(spec))\n    return module.K\nARG§ = 1",
        "conf§/a.py": "K = {1|22}",
    },
    "module of a script that a task runs": {
        "": "def f§(x): return subprocess.check_output([sys.executable, '-B', 'tools§/sim.py'])\nARG§ = 1",
        "tools§/sim.py": "import physics\nprint(physics.K)",
        "tools§/physics.py": "K = {1|22}",
    },
    "module's __getattr__": {
        "": "import lib§\ndef f§(x): return lib§.K\nARG§ = 1",
        "lib§.py": "_D = dict(K={1|22})\ndef __getattr__(name):\n    if name in _D: return _D[name]\n    raise AttributeError",
    },
    "input in the home folder": {
        "": "def f§(x): return open(os.path.expanduser(x)).read()\nARG§ = Path('~/in§')",
        "in§": "{a|b}",
    },
    "module that runs as a program": {
        "": "import lib§\ndef f§(x): return subprocess.check_output([sys.executable, lib§.__file__])\nARG§ = 1",
        "lib§.py": "if __name__ == '__main__': print({1|22})",
    },
    "lambda": "f§ = lambda x: x + {1|2}\nARG§ = 1",
    "inner function": "def f§(x): return [(lambda: {1|2})() for _ in range(x)]\nARG§ = 1",
    "closure": "f§ = (lambda k: lambda x: x + k)({1|2})\nARG§ = 1",
    "partial": "f§ = functools.partial(pow, {2|3})\nARG§ = 2",
    "bound method's object": "class A§:\n    def __init__(self, k): self.k = k\n    def m(self, x): return self.k\n"
    "f§ = A§({1|2}).m\nARG§ = 1",
    "callable object's class": "class A§:\n    def __call__(self, x): return {1|2}\nf§ = A§()\nARG§ = 1",
    "helper": "def h§(x): return x + {1|22}\ndef f§(x): return h§(x)\nARG§ = 1",
    "helper's helper": "def g§(): return {1|2}\ndef h§(): return g§()\ndef f§(x): return h§()\nARG§ = 1",
    "decorator's argument": "def d§(k):\n    def on(g):\n        @functools.wraps(g)\n        def w(x): return k * g(x)\n"
    "        return w\n    return on\n@d§({1|2})\ndef f§(x): return x\nARG§ = 1",
    "cached helper": "@functools.cache\ndef h§(x): return {1|2}\ndef f§(x): return h§(x)\nARG§ = 1",
    "registered function": "@functools.singledispatch\ndef h§(x): return 0\n@h§.register(int)\ndef _(x): return {1|2}\n"
    "def f§(x): return h§(x)\nARG§ = 1",
    "lambdas swapped": "{A§, B§|B§, A§} = lambda: 1, lambda: 2\ndef f§(x): return A§() - B§()\nARG§ = 1",
    "function as the argument": "def h§(): return {1|2}\ndef f§(x): return x()\nARG§ = h§",
    "lambdas as the argument": "def f§(x): return x[0]()\nARG§ = [lambda: 1, lambda: 2][::{1|-1}]",
    "global of an argument's method": "K§ = {1|2}\nclass A§:\n    def m(self): return K§\ndef f§(x): return x.m()\nARG§ = A§()",
    "base class": "class B§:\n    @property\n    def p(self): return {1|2}\nclass A§(B§): pass\ndef f§(x): return x.p\nARG§ = A§()",
    "class attribute": "class A§:\n    k = {1|2}\ndef f§(x): return A§.k\nARG§ = 1",
    "new subclass": "class A§: pass\n{|class B§(A§): pass}\ndef f§(x): return len(A§.__subclasses__())\nARG§ = 1",
    "enum's value": "class E§(enum.Enum):\n    A = {1|2}\ndef f§(x): return E§.A.value\nARG§ = 1",
    "field's default": "@dataclasses.dataclass\nclass C§:\n    a: list = dataclasses.field(default_factory=lambda: [{1|2}])\n"
    "def f§(x): return C§().a\nARG§ = 1",
    "docstring that is read": "def h§(): '{a|b}'\ndef f§(x): return h§.__doc__\nARG§ = 1",
    "global": "K§ = {1|22}\ndef f§(x): return x * K§\nARG§ = 1",
    "global by a computed name": "K§ = {1|2}\ndef f§(x): return globals()['K' + x]\nARG§ = '§'",
    "item of a global": "K§ = dict(a=[np.zeros(3)])\nK§['a'][0][1] = {1|2}\ndef f§(x): return K§['a'][0][1]\nARG§ = 1",
    "other sentinel": "A§, B§ = object(), object()\ndef f§(x): return x is A§\nARG§ = {A§|B§}",
    "helper in a module": {
        "": "import lib§\ndef f§(x): return lib§.h(x)\nARG§ = 1",
        "lib§.py": "def h(x): return x + {1|22}",
    },
    "task in a module": {"": "from lib§ import f as f§\nARG§ = 1", "lib§.py": "def f(x): return x + {1|22}"},
    "global in a module": {"": "from lib§ import f as f§\nARG§ = 1", "lib§.py": "K = {1|22}\ndef f(x): return K"},
    "module's global that the script sets": {
        "": "import lib§\nlib§.K = {1|2}\nf§ = lib§.f\nARG§ = 1",
        "lib§.py": "K = 0\ndef f(x): return K",
    },
    "global of a module's cached function": {
        "": "from lib§ import f as f§\nARG§ = 1",
        "lib§.py": "import functools\nK = {1|22}\n@functools.cache\ndef f(x): return K",
    },
    "module that only the task imports": {
        "": "def f§(x):\n    from pack§ import a\n    return a.h()\nARG§ = 1",
        "pack§/__init__.py": "",
        "pack§/a.py": "from .b import h",
        "pack§/b.py": "def h(): return {1|22}",
    },
    "module by a computed name": {
        "": "def f§(x): return __import__(x).K\nARG§ = 'lib§'",
        "lib§.py": "K = {1|22}",
    },
    "module's connection": {
        "": "from lib§ import f as f§\nARG§ = 1",
        "lib§.py": "import sqlite3\nDB = sqlite3.connect('{a|bb}§.db')\n"
        "def f(x): return DB.execute('pragma database_list').fetchone()[2]",
    },
    "installed package": {
        "": "import kit§\ndef f§(x): return kit§.h()\nARG§ = 1",
        "site-packages/kit§.py": "def h(): return {1|22}",
        "site-packages/kit§-1.dist-info/METADATA": "Name: kit§\nVersion: {1|2}\n",
    },
    "project that was installed again": {
        "": "def f§(x):\n    import kit§\n    return kit§.h()\nARG§ = 1",
        "site-packages/kit§.py": "def h(): return {1|22}",
        "site-packages/kit§-1.dist-info/METADATA": "Name: kit§\nVersion: 1\n",
        "site-packages/kit§-1.dist-info/direct_url.json": "\\{}",
        "site-packages/kit§-1.dist-info/RECORD": "kit§.py,sha256={a|b},1",
    },
    "library's attribute": {
        "": "import kit§\nkit§.LIMIT = {1|2}\ndef f§(x): return kit§.h()\nARG§ = 1",
        "site-packages/kit§.py": "LIMIT = 0\ndef h(): return LIMIT",
    },
    "variable that is set outside": "def f§(x): return os.environ['RUN']\nARG§ = 1",
    "variable by a computed name": "os.environ['MY_A'] = '{1|2}'\ndef f§(x): return os.environ['MY_' + x]\nARG§ = 'A'",
    "option that changes what is computed": "pd.set_option('display.precision', {1|2})\n"
    "def f§(x): return pd.Series([1 / 3]).to_string()\nARG§ = 1",
    "folder in which names are computed": {
        "": "os.chdir('{a|b}')\ndef f§(x): return open(x).read()\nARG§ = 'in'",
        "a/in": "a",
        "b/in": "b",
    },
    "argument's type": "def f§(x): return repr(x)\nARG§ = {1|True}",
    "zero's sign": "def f§(x): return repr(x)\nARG§ = [{0.0|-0.0}]",
    "dictionary's order": "def f§(x): return list(x)\nARG§ = dict({a=1, b=2|b=2, a=1})",
    "one list or two": "def f§(x): return x[0] is x[1]\nARG§ = {[[]] * 2|[[], []]}",
    "array's type": "def f§(x): return str(x.dtype)\nARG§ = np.zeros(4, '{i4|f4}')",
    "array's shape": "def f§(x): return x.shape\nARG§ = np.zeros({(2, 3)|(3, 2)})",
    "array's mask": "def f§(x): return float(x.sum())\nARG§ = np.ma.array([1, 2], mask={[0, 1]|[1, 0]})",
    "middle of a large array": "def f§(x): return x.sum()\nARG§ = np.zeros(300_000)\nARG§[150_001] = {1|2}",
    "number or text in a column": "def f§(x): return repr(x.a[0])\nARG§ = pd.DataFrame(dict(a=[{1|'1'}, 'b']))",
    "frame's index": "def f§(x): return list(x.index)\nARG§ = pd.DataFrame(dict(a=[1]), index=[{1|2}])",
    "order of categories": "def f§(x): return x.max()\n"
    "ARG§ = pd.Series(pd.Categorical(['a', 'b'], ['a', 'b'][::{1|-1}], ordered=True))",
    "time zone": "def f§(x): return x[0].hour\nARG§ = pd.date_range('2020', periods=2, tz='UTC').tz_convert('{UTC|+01:00}')",
    "input": {"": "def f§(x): return x.read_text()\nARG§ = Path('in§')", "in§": "{a|bb}"},
    "input of the same size and time": {
        "": "os.utime('in§', (1, 1))\ndef f§(x): return x.read_text()\nARG§ = Path('in§')",
        "in§": "{a|b}",
    },
    "input of a program": {"": "def f§(x): return os.popen(f'cat \\{x}').read()\nARG§ = Path('in§')", "in§": "{a|b}"},
    "input in an object": {
        "": "def f§(x): return open(x['in'][0]).read()\nARG§ = \\{'in': [Path('in§')]}",
        "in§": "{a|b}",
    },
    "input in a global": {"": "IN§ = Path('in§')\ndef f§(x): return IN§.read_text()\nARG§ = 1", "in§": "{a|b}"},
    "input in a folder": {"": "def f§(x): return open(f'\\{x}/a').read()\nARG§ = Path('data§')", "data§/a": "{a|b}"},
    "program's input in a global folder": {
        "": "BASE§ = Path.cwd()\ndef f§(x): return subprocess.check_output(['cat', BASE§ / 'in§'])\nARG§ = 1",
        "in§": "{a|b}",
    },
    "folder that a program reads": {
        "": "def f§(x): return os.popen(f'cat \\{x}/*/a').read()\nARG§ = Path('data§')",
        "data§/deep/a": "{a|b}",
    },
    "new file in a folder": "os.makedirs('data§/{a|b}')\ndef f§(x): return len(list(x.iterdir()))\nARG§ = Path('data§')",
    "input that was missing": "{|Path('in§').touch()}\ndef f§(x): return x.exists()\nARG§ = Path('in§')",
    "output that was deleted": "{|os.remove('out§')}\ndef f§(x): return x.write_text('a')\nARG§ = Path('out§')",
    "input that the task rewrites": {
        "": "def f§(x):\n    x.write_text(text := x.read_text().upper())\n    return text\nARG§ = Path('in§')",
        "in§": "{a|b}",
    },
}
