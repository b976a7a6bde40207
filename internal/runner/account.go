package runner

import (
	"bytes"
	"cmp"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/moby/sys/user"

	"github.com/sandboxd/sandboxd/internal/container"
	"github.com/sandboxd/sandboxd/internal/userns"
	"github.com/sandboxd/sandboxd/internal/workspace"
)

// account is who a sandbox's commands run as.
type account struct {
	user.ExecUser
	// files give it a name, where the image has none for it.
	files []container.File
}

func (r *Runner) account(s spec, root *root) (account, error) {
	name := cmp.Or(r.Config.User, root.user())
	switch {
	case r.IDs.Single || s.role >= forLayer:
		name = "0:0"
	case s.workspace != nil:
		name = strconv.Itoa(s.workspace.UID) + ":" + strconv.Itoa(s.workspace.UID)
	}
	passwd, group := root.readFile("etc/passwd"), root.readFile("etc/group")
	found, err := user.GetExecUser(name, nil, bytes.NewReader(passwd), bytes.NewReader(group))
	if err != nil {
		return account{}, invalid("user %.40q: %v", name, err)
	}
	if max(found.Uid, found.Gid) >= userns.Size {
		return account{}, invalid("user %.40q: a sandbox's ids end at %d", name, userns.Size-1)
	}
	who := account{ExecUser: *found}
	who.Sgids = slices.DeleteFunc(who.Sgids, func(gid int) bool { return gid >= userns.Size || r.IDs.Single })

	switch {
	case s.role >= forLayer:
		who.Home = "/tmp" // keeps installers' caches out of the layer
	case s.workspace != nil || !r.ownsHome(root, who.ExecUser):
		who.Home = workspace.MountPoint
	}
	if users, _ := user.ParsePasswdFilter(bytes.NewReader(passwd), func(u user.User) bool { return u.Uid == who.Uid }); len(users) == 0 {
		who.addLine("etc/passwd", passwd, fmt.Sprintf("sandbox:x:%d:%d::%s:/bin/sh", who.Uid, who.Gid, who.Home))
	}
	if groups, _ := user.ParseGroupFilter(bytes.NewReader(group), func(g user.Group) bool { return g.Gid == who.Gid }); len(groups) == 0 {
		who.addLine("etc/group", group, fmt.Sprintf("sandbox:x:%d:", who.Gid))
	}
	return who, nil
}

func (a *account) addLine(path string, text []byte, line string) {
	if len(text) > 0 && !bytes.HasSuffix(text, []byte("\n")) {
		line = "\n" + line
	}
	a.files = append(a.files, container.File{Path: path, Mode: 0o644, Data: append(text, line+"\n"...)})
}

// ownsHome reports whether the image has a home directory that the user can write.
func (r *Runner) ownsHome(root *root, who user.ExecUser) bool {
	if root.image == nil || strings.Trim(who.Home, "/") == "" {
		return false
	}
	image, err := os.OpenRoot(root.image.Root)
	if err != nil {
		return false
	}
	defer image.Close()
	info, err := image.Stat(strings.TrimLeft(who.Home, "/"))
	uid, _ := r.IDs.Owner(who.Uid, who.Gid)
	return err == nil && info.IsDir() && int(info.Sys().(*syscall.Stat_t).Uid) == uid
}
