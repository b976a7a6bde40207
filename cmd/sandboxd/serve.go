package main

import (
	"context"
	"errors"
	"path/filepath"

	"github.com/urfave/cli/v3"

	"github.com/sandboxd/sandboxd/internal/api"
	"github.com/sandboxd/sandboxd/internal/config"
	"github.com/sandboxd/sandboxd/internal/mcp"
	"github.com/sandboxd/sandboxd/internal/workspace"
)

func serveCommand() *cli.Command {
	return &cli.Command{
		Name:  "serve",
		Usage: "serve the HTTP API",
		Flags: settingFlags(config.Server, config.Workspaces, config.Jobs, config.ImageCache, config.Installs,
			config.Capacity, config.Callers),
		Action: withRunner(mode{serving: true, noArgs: true}, serve),
	}
}

func serve(ctx context.Context, _ *cli.Command, a *app) (err error) {
	workspaces, err := a.openWorkspaces(a.data.Path)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, workspaces.Close()) }()
	return api.Serve(ctx, api.Options{
		Config: a.config, Runner: a.runner, Workspaces: workspaces, DataDir: a.data.Path,
		Cgroups: a.cgroups.Version(), Log: a.log, MCP: mcp.New(a.config, a.runner).ServeWorkspace,
	})
}

func (a *app) openWorkspaces(parent string) (*workspace.Store, error) {
	return workspace.Open(workspace.Options{
		Dir: filepath.Join(parent, "workspaces"), Run: a.data.Run,
		IDs: a.ids, UIDMin: a.config.UIDMin, UIDMax: a.config.UIDMax,
		Quota: a.config.QuotaBytes, Reserve: a.config.DiskReserve, Retention: a.config.Retention,
	})
}
