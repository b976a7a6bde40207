package runner

import (
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/sandboxd/sandboxd/internal/container"
	"github.com/sandboxd/sandboxd/internal/language"
	"github.com/sandboxd/sandboxd/internal/workspace"
)

// Where pip and npm install in a workspace.
const (
	userDir    = ".local"
	userPrefix = workspace.MountPoint + "/" + userDir
)

// baseEnv is the environment of every command in a sandbox. Nothing of our own is in it.
func (r *Runner) baseEnv(s spec, root *root, who account, files []container.File) []string {
	env := []string{
		"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME=" + who.Home, "HOSTNAME=" + container.Hostname,
		"LANG=C.UTF-8", "PYTHONUNBUFFERED=1", "PIP_BREAK_SYSTEM_PACKAGES=1", "PIP_DISABLE_PIP_VERSION_CHECK=1",
	}
	env = merge(env, threadVars(r.cores()), root.env())

	switch {
	case s.workspace != nil:
		env = merge(env, []string{
			"HOME=" + who.Home, "ARTIFACT_DIR=" + workspace.MountPoint + "/" + workspace.OutDir,
			"PYTHONIOENCODING=utf-8", "NPM_CONFIG_PREFIX=" + userPrefix,
		})
		env = prepend(env, "NODE_PATH", workspace.MountPoint+language.NodeModules+":"+userPrefix+"/lib"+language.NodeModules)
	case s.role == forJobs:
		env = merge(env, []string{"ARTIFACT_DIR=" + workspace.MountPoint + "/" + artifactsDir})
	default:
		env = merge(env, []string{"HOME=" + who.Home})
	}
	if len(root.layers) > 0 || s.role == forREPL {
		env = merge(env, []string{"PATH=" + lookup(env, "PATH") + ":" + language.NodeModules + "/.bin"})
	}
	if s.workspace != nil {
		env = prepend(env, "PATH", userPrefix+"/bin")
	}

	if !s.network { // retrying would only make the failure slow
		return merge(env, []string{"PIP_RETRIES=0", "NPM_CONFIG_FETCH_RETRIES=0"})
	}
	if slices.ContainsFunc(files, func(f container.File) bool { return f.Path == caBundlePath }) {
		for _, name := range []string{"SSL_CERT_FILE", "PIP_CERT", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS"} {
			env = append(env, name+"="+caBundlePath)
		}
	}
	return merge(env, language.MirrorEnv(r.policy.MirrorURL))
}

// threadVars tell runtimes how many threads can be busy.
func threadVars(cores int) (env []string) {
	for _, name := range []string{"GOMAXPROCS", "OMP_NUM_THREADS", "PYTHON_CPU_COUNT", "RAYON_NUM_THREADS", "TOKIO_WORKER_THREADS"} {
		env = append(env, name+"="+strconv.Itoa(cores))
	}
	return env
}

// environment is that of the job's commands: the sandbox's, then the language's, then the job's own.
func (t *task) environment(b *box) []string {
	env := merge(b.env, pairs(t.lang.Env), t.env)
	if t.Plots || t.REPL != "" {
		env = prepend(merge([]string{language.PlotsVar}, env), "PYTHONPATH", language.PlotsDir)
	}
	if t.Workspace != nil && t.Command == "" && t.REPL == "" { // the code lies elsewhere, but may import the user's files
		env = prepend(env, "PYTHONPATH", workspace.MountPoint)
	}
	if len(t.Cases) > 0 { // or each case would leave bytecode, and so need a new sandbox
		env = merge([]string{"PYTHONDONTWRITEBYTECODE=1"}, env)
	}
	return env
}

func pairs(variables map[string]string) (env []string) {
	for _, name := range slices.Sorted(maps.Keys(variables)) {
		env = append(env, name+"="+variables[name])
	}
	return env
}

// merge returns a new list, in which a later variable replaces an earlier one of its name.
func merge(lists ...[]string) []string {
	env := make([]string, 0, len(lists[0])+8)
	index := make(map[string]int, cap(env))
	for _, list := range lists {
		for _, variable := range list {
			name, _, _ := strings.Cut(variable, "=")
			if i, ok := index[name]; ok {
				env[i] = variable
			} else if !strings.ContainsRune(variable, 0) { // an image's may hold anything
				index[name], env = len(env), append(env, variable)
			}
		}
	}
	return env
}

func lookup(env []string, name string) string {
	for _, variable := range env {
		if value, ok := strings.CutPrefix(variable, name+"="); ok {
			return value
		}
	}
	return ""
}

// prepend puts a directory at the front of a search path.
func prepend(env []string, name, dir string) []string {
	if old := lookup(env, name); old != "" {
		dir += ":" + old
	}
	return merge(env, []string{name + "=" + dir})
}
