"""The shell scripts of each step. Data reaches them only as arguments and files."""

WORK = "/tmp/.engine"

PRELUDE = f"""
source ~/.bashrc
work={WORK} original=/root/my_repo
activate() {{ source /opt/miniconda3/etc/profile.d/conda.sh && conda activate testbed; }}
restore() {{ rm -rf /testbed/* && cp -r "$original"/* /testbed/; }}
apply() {{ git apply --whitespace=fix "$@"; }}
commit_all() {{
  rm -rf .git && git init -q --template= || return
  printf '[user]\\nname = FeatureBench\\nemail = fb@bench.com\\n' >>.git/config
  git -c core.compression=0 add -A
  git -c gc.auto=0 -c maintenance.auto=false commit -q --allow-empty -m 'Before the patch' || true
}}
cd /testbed || exit
"""

EXPORT = """printf '\\n%s\\n' "$@" >>~/.bashrc"""

# Arguments: what to delete once the feature is masked.
MASK = """
(activate) && restore || exit
apply "$work/mask.diff" || { echo "The task's own patch does not apply."; exit 1; }
rm -rf -- "$@" && commit_all
"""

EMPTY = """
(activate) && find /testbed -mindepth 1 -delete || exit
echo 'put all codes in this folder' >README.md && commit_all
"""

# Arguments: options that exclude the target tests. It works in an index of its own.
REVERSE_MASK = """
export GIT_INDEX_FILE=$work/index
git -c core.compression=0 add -A -f && masked=$(git write-tree) &&
  apply --cached --reverse "$@" "$work/mask.diff" &&
  git diff-index --cached --patch --binary "$masked" >"$work/prediction.diff"
"""

# Lists each file that the patch names, under its old name too, after its state and a tab.
APPLY = r"""
apply --verbose "$work/prediction.diff" || exit
for direction in --no-reverse --reverse; do
  git apply $direction --numstat -z "$work/prediction.diff" 2>/dev/null
done | while IFS= read -r -d '' entry; do
  path=${entry#*$'\t'*$'\t'}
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
apply --reverse "$work/tests.diff" && exit
export GIT_INDEX_FILE=$work/index
git read-tree HEAD && git update-index --force-remove -- "$1" &&
  apply --cached --check --reverse "$work/tests.diff" && exit {BLOCKED}
echo "The task's test_patch does not apply."; exit 1
"""

# The list has each folder before what it holds.
PUT_BACK = """
xargs -0 rm -rf -- <"$work/machinery"
while IFS= read -r -d '' path; do
  [ ! -e "$original/$path" ] || (cd "$original" && cp -r --parents -- "$path" /testbed) || exit
done <"$work/machinery"
"""

# What an installation can change to sway the tests: it runs the patch's code as root.
_WATCHED = r"""
activate || exit
site=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
watched() (
  shopt -s nullglob
  for path in "$site"/{*.pth,{site,user}customize*,pytest{,.py,_timeout.py},_pytest,pluggy} \
      "$(command -v pytest)" ~/.{bashrc,profile,bash_profile} /opt/miniconda3/etc/profile.d \
      /{,testbed/}.pytest.{ini,toml} /{conftest.py,pytest.ini} "$original"; do
    [ ! -e "$path" ] || printf '%s\0' "$path"
  done
)
plugins() { grep -ls pytest11 "$site"/*/entry_points.txt; }
"""

# With an argument, whatever the installation changes of that is put back afterwards.
BEFORE_INSTALL = rf"""{_WATCHED}
plugins >"$work/plugins"
[ $# = 0 ] || watched | grep -zv ^/testbed/ | tar -cPf "$work/saved.tar" --null -T - || exit
touch "$work/stamp"
"""

INSTALL = "activate && pip install ."

AFTER_INSTALL = rf"""{_WATCHED}
new_plugins() {{
  plugins | while read -r file; do
    grep -qF "${{file%-*.dist-info/*}}-" "$work/plugins" || grep -qxF "$file" "$work/plugins" ||
      printf '%s\0' "$file"
  done
}}
{{
  new_plugins
  watched | xargs -0 sh -c 'find "$@" -name __pycache__ -prune -o \
    ! -type d \( -cnewer "$0" -o -path "/testbed/*" \) -print0' "$work/stamp"
}} >"$work/changes"
if [ $# != 0 ]; then
  {{ new_plugins; watched; }} | xargs -0 rm -rf -- && tar -xPf "$work/saved.tar"
fi
"""

RESTORE = "restore"

POINT_TESTS_AT_AGENT = """
apply "$work/tests.diff" || { echo "The task's test_patch does not apply."; exit 1; }
"""

HIDE_ORIGINAL = 'rm -rf "$original"'

# Arguments: a file, and text to add to it.
APPEND = """printf '%s' "$2" >>"$1" """

ARCHIVE = """tar -cf "$work/tree.tar" --hard-dereference --exclude=./.git ."""
