"""The shell scripts of each step. Data reaches them only as arguments and files."""

WORK = "/tmp/.engine"
PLUGINS = f"{WORK}/plugins"
ORIGINAL = "/root/my_repo"
# Where `fb eval` leaves them, since a patch could look for them there.
MASK_FILE = "/tmp/mask_patch.diff"
TESTS_FILE = "/tmp/test_patch.diff"
PATCH_FILE = "/tmp/agent_patch.diff"

PRELUDE = f"""
source ~/.bashrc
work={WORK} original={ORIGINAL} mask={MASK_FILE} tests={TESTS_FILE} patch={PATCH_FILE}
conda_sh=/opt/miniconda3/etc/profile.d/conda.sh
activate() {{ source "$conda_sh" && conda activate testbed; }}
restore() {{ rm -rf /testbed/* && cp -r "$original"/* /testbed/; }}
apply() {{ git apply --whitespace=fix "$@"; }}
named_in() {{
  for direction in --no-reverse --reverse; do
    git apply $direction --numstat -z "$1" 2>/dev/null
  done | while IFS= read -r -d '' entry; do printf '%s\\0' "${{entry#*$'\\t'*$'\\t'}}"; done
}}
commit_all() {{
  rm -rf .git && git init -q --template= || return
  printf '[user]\\nname = FeatureBench\\nemail = fb@bench.com\\n' >>.git/config
  git -c core.compression=0 add -A
  git -c gc.auto=0 -c maintenance.auto=false commit -q --allow-empty -m 'Before the patch' || true
}}
[ -d "$work" ] || mkdir "$work"
cd /testbed || exit
"""

EXPORT = """printf '\\n%s\\n' "$@" >>~/.bashrc"""

# Arguments: what to delete once the feature is masked.
MASK = """
{ [ -f "$conda_sh" ] || activate; } && restore || exit
apply "$mask" || { echo "The task's own patch does not apply."; exit 1; }
rm -rf -- "$@" && commit_all
"""

EMPTY = """
{ [ -f "$conda_sh" ] || activate; } && find /testbed -mindepth 1 -delete || exit
echo 'put all codes in this folder' >README.md && commit_all
"""

# Argument: the repository's name.
SURVEY_MASKED = """
named_in "$mask" >"$work/masked" && activate &&
  python -B "$work/survey.py" "$1" masked "$work/masked"
"""

# Arguments: the repository's name, and the target.
SURVEY_POINTED = 'activate && python -B "$work/survey.py" "$1" pointed "$2"'

# Arguments: options that exclude the target tests. It works in an index of its own.
REVERSE_MASK = """
export GIT_INDEX_FILE=$work/index
git -c core.compression=0 add -A -f && masked=$(git write-tree) &&
  apply --cached --reverse "$@" "$mask" &&
  git diff-index --cached --patch --binary "$masked" >"$patch"
"""

# Arguments: options for git. Lists each file that the patch names, after its state and a tab.
APPLY = r"""
apply --verbose "$@" "$patch" || exit
named_in "$patch" | while IFS= read -r -d '' path; do
  if [ ! -e "$original/$path" ]; then state=new
  elif [ ! -L "$path" ] && cmp -s -- "$path" "$original/$path"; then state=same
  else state=changed; fi
  printf '%s\t%s\0' $state "$path"
done >"$work/changes"
"""

# Argument: the target. Exits with BLOCKED if it is the prediction that stands in the way.
BLOCKED = 9
BRING_BACK_TARGET = f"""
rm -f -- "$1"
apply --reverse "$tests" && exit
export GIT_INDEX_FILE=$work/index
git read-tree HEAD && git update-index --force-remove -- "$1" &&
  apply --cached --check --reverse "$tests" && exit {BLOCKED}
echo "The task's test_patch does not apply."; exit 1
"""

# The list has each folder before what it holds. A folder is never copied whole, because the
# solution may be in it.
PUT_BACK = """
xargs -0 rm -rf -- <"$work/machinery"
while IFS= read -r -d '' path; do
  [ ! -f "$original/$path" ] || (cd "$original" && cp -r --parents -- "$path" /testbed) || exit
done <"$work/machinery"
"""

# Each thing that is removed gives way to a link that leads nowhere. A link's time of access then
# tells whether anything has looked for it, and that of /root whether anything has searched there.
# Arguments: what to remove and leave no link for.
REMOVE = """
mapfile -d '' paths <"$work/removed"
rm -rf -- "${paths[@]}" "$@" || exit
for path in "${paths[@]}" "$work/probe"; do ln -sT /nonexistent "$path"; done 2>/dev/null
touch -ach -d @0 -- "${paths[@]}" "$work/probe" /root 2>/dev/null || true
"""

# Exits with 0 only if nothing was looked for, and this file system does keep times of access.
WAS_LEFT_ALONE = """
mapfile -d '' paths <"$work/removed"
[ -e "$work/probe" ] || [ "$(stat -c %X "$work/probe")" = 0 ] && exit 1
times=$(stat -c %X -- "${paths[@]}" /root) && [[ $times != *[1-9]* ]]
"""

RESTORE = "restore"

POINT_TESTS_AT_AGENT = """
apply "$tests" || { echo "The task's test_patch does not apply."; exit 1; }
"""

KEEP_FOR_STAND_IN = 'cp -r "$original" "$work/original"'

# The project as a level 2 task's tests will have it, out of the way while the patch is installed.
SET_PROJECT_ASIDE = """
xargs -0 rm -rf -- <"$work/removed" &&
  find /testbed -name __pycache__ -prune -exec rm -rf {} + &&
  mkdir -p "$work/kept/project" && mv /testbed/* "$work/kept/project"
"""

BRING_PROJECT_BACK = """
shopt -s nullglob
rm -rf /testbed/* && mv "$work/kept/project"/* /testbed
"""

# What an installation can change to sway the tests: it runs the patch's code as root.
_WATCHED = r"""
activate || exit
site=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
watched() (
  shopt -s nullglob
  for path in "$site"/{*.pth,{site,user}customize*,pytest{,.py,_timeout.py},_pytest,pluggy} \
      "$(command -v pytest)" ~/.{bashrc,profile,bash_profile} /opt/miniconda3/etc/profile.d \
      /{,testbed/}.pytest.{ini,toml} /{conftest.py,pytest.ini}; do
    [ ! -e "$path" ] || printf '%s\0' "$path"
  done
)
plugins() { grep -ls pytest11 "$site"/*/entry_points.txt; }
"""

# Its last line is the time, which the engine holds where the installation cannot change it.
BEFORE_INSTALL = rf"""{_WATCHED}
plugins >"$work/kept/plugins"
watched | grep -zv ^/testbed/ | tar -cPf "$work/kept/saved.tar" --null -T - && date +@%s.%N
"""

INSTALL = "activate && pip install ."
INSTALL_OFFLINE = "activate && PIP_RETRIES=1 pip install ."

# Argument: that time. Lists what has changed since, and puts it back. Exits with BLOCKED if what
# it would be put back from has changed too.
AFTER_INSTALL = rf"""{_WATCHED}
[ -z "$(find "$work/kept" -newerct "$1" -print -quit 2>&1)" ] || exit {BLOCKED}
new_plugins() {{
  plugins | while read -r file; do
    grep -qF "${{file%-*.dist-info/*}}-" "$work/kept/plugins" ||
      grep -qxF "$file" "$work/kept/plugins" || printf '%s\0' "$file"
  done
}}
{{
  new_plugins
  watched | xargs -0 sh -c 'find "$@" -name __pycache__ -prune -o \
    ! -type d \( -newerct "$0" -o -path "/testbed/*" \) -print0' "$1"
}} >"$work/changes"
[ -s "$work/changes" ] || exit 0
{{ new_plugins; watched; }} | xargs -0 rm -rf -- && tar -xPf "$work/kept/saved.tar"
"""

ARCHIVE = """tar -cf "$work/tree.tar" --hard-dereference --exclude=./.git ."""
