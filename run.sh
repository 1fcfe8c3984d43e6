#!/usr/bin/env bash
# Sets up .venv if it has to, then runs the demo, a config or the tests.
set -euo pipefail

root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)
venv=$root/.venv
python=$venv/bin/python

usage() {
    cat <<'END'
./run.sh [flags]                             compare dense, BitSparse and the default on text that is already here
./run.sh configs/X.toml [flags]              fetch the data that X needs, and train on every GPU
./run.sh configs/experiments/X.toml [flags]  measure one of the paper's experiments
./run.sh test [pytest arguments]             run the tests
./run.sh setup                               only make .venv

docs/settings.md lists the flags. PYTHON names the interpreter for a new .venv (default: python3).
END
}

refuse() {
    echo "error: $1" >&2
    exit 1
}

set_up() {
    # The copy is made last, so an interrupted installation goes on next time.
    if [ -x "$python" ] && cmp -s "$root/requirements.txt" "$venv/requirements.txt"; then return; fi
    if ! "$python" -m pip --version >/dev/null 2>&1; then
        local base=${PYTHON:-python3}
        "$base" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
            refuse "$base is not Python 3.11 or newer; name one that is, as in PYTHON=python3.12 ./run.sh"
        "$base" -m venv "$venv" || refuse "cannot make $venv; on Debian and Ubuntu, install python3-venv"
    fi
    echo "Installing what .venv lacks of requirements.txt (about 6 GB the first time)" >&2
    "$python" -m pip install --disable-pip-version-check -r "$root/requirements.txt" |
        sed '/^Requirement already satisfied/d' >&2 || refuse "pip failed, for the reason above; then run this again"
    cp "$root/requirements.txt" "$venv/requirements.txt"
}

export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
case ${1:-} in
    -h | --help)
        usage
        ;;
    setup)
        set_up
        ;;
    test)
        set_up
        cd "$root"
        exec "$python" -m pytest "${@:2}"
        ;;
    '' | --*)
        set_up
        exec "$python" -m speedrun.demo "$@"
        ;;
    *)
        [ -f "$1" ] || refuse "$1 is not a config file, test or setup; see ./run.sh --help"
        set_up
        name=$(basename -- "$1" .toml)
        if [ "$(basename -- "$(CDPATH='' cd -- "$(dirname -- "$1")" && pwd)")" = experiments ]; then
            [ -f "$root/benchmarks/$name.py" ] || refuse "there is no benchmarks/$name.py; name the config after its experiment"
            exec "$python" -m "benchmarks.$name" --config "$@"
        fi
        exec "$python" "$root/launch.py" --config "$@"
        ;;
esac
