name: qsabench gate
description: Time and check a base revision against the checked-out one, live and interleaved.

inputs:
  target:
    description: A .py benchmark file or a .toml scenario.
    required: true
  base:
    description: >-
      The revision to compare with. It is fetched if the clone lacks it. On a pull request's merge commit,
      its first parent takes the place of the event's base commit.
    default: ${{ github.event.pull_request.base.sha || github.event.merge_group.base_sha || github.event.before }}
  threshold:
    description: The smallest slowdown that fails, in percent.
    default: "3"
  setup:
    description: A shell command that builds each side.
    default: ""
  allow-changed:
    description: Whether to pass a trial whose inputs changed, although it is neither timed nor compared.
    default: "false"
  args:
    description: More arguments for `qsabench gate`, one a line, such as --filter=rms_norm/*.
    default: ""
  out:
    description: Where to save the comparison's JSON.
    default: qsabench-gate.json
  extras:
    description: The extras to install qsabench with if `python` does not have it, such as cpu or cuda.
    default: cpu
  working-directory:
    description: The folder to run in.
    default: .

runs:
  using: composite
  # Inputs reach the scripts through the environment, so that no branch name or argument is run as code.
  steps:
    - name: Install qsabench
      shell: bash
      env:
        EXTRAS: ${{ inputs.extras }}
      run: |
        python -P -c 'import qsabench' 2>/dev/null || python -m pip install "${GITHUB_ACTION_PATH}[${EXTRAS}]"

    - name: Gate
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        TARGET: ${{ inputs.target }}
        BASE: ${{ inputs.base }}
        PULL_REQUEST_BASE: ${{ github.event.pull_request.base.sha }}
        PULL_REQUEST_HEAD: ${{ github.event.pull_request.head.sha }}
        THRESHOLD: ${{ inputs.threshold }}
        SETUP: ${{ inputs.setup }}
        ALLOW_CHANGED: ${{ inputs.allow-changed }}
        ARGS: ${{ inputs.args }}
        OUT: ${{ inputs.out }}
      run: |
        if [[ -n $BASE && $BASE == "$PULL_REQUEST_BASE" ]]; then
          # The event's base can be older than what was merged into, which would blame one change for another.
          # A shallow clone hides a commit's parents, except in its raw text.
          read -r first second <<<"$(git cat-file commit HEAD | sed -n '1,/^$/s/^parent //p' | xargs)"
          [[ $second != "$PULL_REQUEST_HEAD" ]] || BASE=$first
        fi
        if [[ $BASE =~ ^0*$ ]]; then
          echo "error: this event has no base revision. Give the action's input 'base'." >&2
          exit 2
        fi
        if ! git rev-parse --quiet --verify --end-of-options "$BASE^{commit}" >/dev/null; then
          fetch=(git fetch --quiet --no-tags)
          [[ $(git rev-parse --is-shallow-repository) == false ]] || fetch+=(--depth=1)
          "${fetch[@]}" --end-of-options origin "${BASE#origin/}"
          BASE=$(git rev-parse FETCH_HEAD)
        fi
        flags=("--base=$BASE" "--threshold=$THRESHOLD" "--out=$OUT")
        [[ -z $SETUP ]] || flags+=("--setup=$SETUP")
        [[ $ALLOW_CHANGED != true ]] || flags+=(--allow-changed)
        while IFS= read -r argument; do
          [[ -z $argument ]] || flags+=("$argument")
        done <<<"$ARGS"
        python -P -m qsabench gate "${flags[@]}" -- "$TARGET"
